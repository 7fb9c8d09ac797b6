"""The process that takes a run from its allocation to its end. `policy` decides; the rest acts."""
