"""A deterministic simulation of whole runs: the real pure code, in a modelled cluster.

    world       one history, from its seed
    troubles    what goes wrong in it
    invariants  what must hold all the same
    clock, cluster, training                  time; hosts, network, disk and scheduler; torchft
    agent, supervisor, heartbeats, workload   stand-ins for the I/O around the pure code

A change to what that I/O does, or to its order, belongs in its stand-in too.
"""
