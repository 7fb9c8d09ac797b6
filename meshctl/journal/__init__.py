"""A run's journal: `events` are what it can say, `file` is how they are stored."""
