"""The fusion center: its state machine, its process and its client."""
