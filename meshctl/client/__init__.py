"""A run or a job, as its user holds it."""
