"""The wire format: the codec, the messages and the subscription topics."""
