"""The client of a center, and the messages and records that it receives."""
