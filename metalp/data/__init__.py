"""Input: table sources, conversion to Arrow, and typed columns."""
