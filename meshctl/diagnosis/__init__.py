"""From the ranks' records to who is stuck or slow. All of it is pure."""
