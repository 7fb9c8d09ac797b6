"""The server on each host. It starts processes and probes, and never runs user code or torch."""
