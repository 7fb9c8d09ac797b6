"""The supervisor's dealings with workers and the lighthouse: starting, watching and stopping."""
