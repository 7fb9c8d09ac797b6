"""What trainers import: the healing transport, and the starter trainer."""
