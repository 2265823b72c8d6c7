"""Tables and summaries, built from settled records one batch at a time."""
