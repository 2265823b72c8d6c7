"""The access modes: how one query's round solicits labels and decides on an answer."""
