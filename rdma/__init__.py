"""The fabric: what a host has, whether it works, and who is to blame when it does not.

    analysis   pure: groups ports into rails, plans the probes, and turns results into findings
    probing    sends test traffic over one link, in a child process of the agent
    weights    WeightSync: hands versions of a state_dict from a learner to its readers
    buffers    RDMABuffer: moves tensors between the processes of a run
    host       one host's ports, GPUs and NCCL settings, from sysfs, verbs and NVML
    verbs      libibverbs, through pyverbs or ctypes

Imports run down this list, and analysis, probing and buffers do not import each other. Nothing here
knows about SLURM's commands or about meshes: `meshctl.check` runs a check on live hosts.
"""
