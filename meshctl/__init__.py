"""Checked host meshes on SLURM, and torchft training that survives their failures.

The names in `__all__` are the public API. Each is imported on first use, so that the CLI, the
agents and the workers load only what they need.
"""

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from meshctl.actors.actor import Actor, current_rank, current_size, endpoint
    from meshctl.actors.meshes import HostMesh, ProcMesh
    from meshctl.actors.shape import ValueMesh
    from meshctl.checkpoints.checkpointer import Checkpointer
    from meshctl.client.job import LocalJob, SlurmJob
    from meshctl.client.run import Run, attach, up
    from meshctl.errors import (
        ActorError,
        AllocationError,
        ConfigError,
        FabricError,
        MeshError,
        SupervisionError,
    )
    from meshctl.future import Future
    from meshctl.rdma.buffers.buffer import RDMABatch, RDMABuffer
    from meshctl.rdma.buffers.membership import rdma_available
    from meshctl.rdma.weights.sync import WeightSync
    from meshctl.train.healing import RDMATransport
    from meshctl.worker.steps import phase, progress

_HOMES = {
    "errors": "ActorError AllocationError ConfigError FabricError MeshError SupervisionError",
    "actors.actor": "Actor current_rank current_size endpoint",
    "future": "Future",
    "client.job": "LocalJob SlurmJob",
    "actors.meshes": "HostMesh ProcMesh",
    "client.run": "Run attach up",
    "actors.shape": "ValueMesh",
    "rdma.buffers.buffer": "RDMABatch RDMABuffer",
    "rdma.buffers.membership": "rdma_available",
    "rdma.weights.sync": "WeightSync",
    "checkpoints.checkpointer": "Checkpointer",
    "train.healing": "RDMATransport",
    "worker.steps": "phase progress",
}

__all__ = [
    "Actor",
    "ActorError",
    "AllocationError",
    "Checkpointer",
    "ConfigError",
    "FabricError",
    "Future",
    "HostMesh",
    "LocalJob",
    "MeshError",
    "ProcMesh",
    "RDMABatch",
    "RDMABuffer",
    "RDMATransport",
    "Run",
    "SlurmJob",
    "SupervisionError",
    "ValueMesh",
    "WeightSync",
    "attach",
    "current_rank",
    "current_size",
    "endpoint",
    "phase",
    "progress",
    "rdma_available",
    "up",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names.split():
                found = getattr(importlib.import_module(f"meshctl.{module}"), name)
                globals()[name] = found
                return found
        raise AttributeError(f"module 'meshctl' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
