"""What one host can tell about its own ports and GPUs, and the findings that all checks share."""
