"""A sensor: its state machine, its process and the fork server that starts many of them."""
