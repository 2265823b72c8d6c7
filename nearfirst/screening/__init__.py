"""MetaLP screening of files and of nodes' tables, and the output of its result."""
