"""Exact access. Start with `round.py`; docs/method.md gives the algorithm as pseudocode."""
