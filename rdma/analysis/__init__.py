"""From surveys and probes to blame. Everything here is pure."""
