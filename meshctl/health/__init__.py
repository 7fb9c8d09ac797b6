"""Readings of a host and its GPUs, and pure rules over them."""
