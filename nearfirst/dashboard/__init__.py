"""The live page and its JSON API: a client of the center, in a separate process."""
