"""The user's code: which files it is, which commit, and a frozen copy of it."""
