"""The fabric: what a host has, whether it works, and who is to blame when it does not.

Nothing here knows about SLURM or meshes. `fleet`, `schedule`, `inquiry` and `diagnose` are pure.
"""
