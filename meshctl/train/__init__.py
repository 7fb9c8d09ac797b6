"""The supervisor, which takes a run from its allocation to its end, and its pure `policy`."""
