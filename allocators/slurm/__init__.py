"""Hosts from SLURM. Only this package knows its commands and its names for a job's states."""
