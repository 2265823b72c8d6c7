"""Screening of tables that stay on their nodes: summaries and their combination."""
