"""The one reader of users' files. `scan` and `to_dataset` are its entry points."""
