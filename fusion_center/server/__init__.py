"""Runs the state machine on ZeroMQ sockets."""
