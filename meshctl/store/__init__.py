"""What is kept under MESHCTL_HOME: run folders, their journals and logs, and host history."""
