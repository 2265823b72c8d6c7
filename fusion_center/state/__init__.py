"""The center's shared state: its sensors, and the frames that it is about to send."""
