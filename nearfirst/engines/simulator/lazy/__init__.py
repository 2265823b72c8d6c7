"""Simulates only the sensors that can transmit, with the same results as simulating all."""
