"""Definitions that sensors and the fusion center share. Needs only pyzmq and msgpack."""
