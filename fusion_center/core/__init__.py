"""The center's state machine and its parts. They perform no I/O."""
