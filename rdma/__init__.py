"""The fabric: what a host has, whether it works, and who is to blame when it does not.

    analysis   pure: groups ports into rails, plans the probes, and turns results into findings
    probing    sends test traffic over one link, in a child process of the agent
    buffers    RDMABuffer and WeightSync: moves tensors between the processes of a run
    host       one host's ports, GPUs and NCCL settings, from sysfs, verbs and NVML
    verbs      libibverbs, through pyverbs or ctypes

Imports run down this list, and the first three do not import each other. Nothing here knows about
SLURM's commands or about meshes: `meshctl.check` runs a check on live hosts.
"""
