"""A torchft job with its own retry loop and a crash. Usage: python torchft_replicas.py [slurm]"""

import asyncio
import os
import signal
import sys

import meshctl

REPLICAS, STEPS, ATTEMPTS = 2, 150, 4


class Trainer(meshctl.Actor):
    @meshctl.endpoint
    def train(self, replica: int, crash_at: int | None) -> float:
        import torch
        import torchft

        torch.manual_seed(0)
        model = torch.nn.Linear(8, 1)
        manager = torchft.Manager(
            pg=torchft.ProcessGroupGloo(),
            state_dict=model.state_dict,
            load_state_dict=model.load_state_dict,
            min_replica_size=REPLICAS,  # steps count only when everyone takes part
            use_async_quorum=False,
            replica_id=f"replica_{replica}",
            checkpoint_transport=meshctl.RDMATransport(),
        )
        optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=0.05))
        torch.manual_seed(replica + 1)
        while manager.current_step() < STEPS:
            if manager.current_step() == crash_at:
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            inputs = torch.randn(32, 8)
            (model(inputs)[:, 0] - inputs.sum(1)).square().mean().backward()
            for parameter in model.parameters():
                manager.allreduce(parameter.grad).wait()
            optimizer.step()
        return model.weight.sum().item()


async def keep_alive(
    job: meshctl.LocalJob | meshctl.SlurmJob, replica: int, lighthouse: str
) -> None:
    for attempt in range(ATTEMPTS):
        hosts = job.state()[f"replica_{replica}"]  # a lost host has been swapped for a spare
        procs = hosts.spawn_procs(name=f"replica_{replica}", env={"RUST_LOG": "warn"})
        try:
            procs.setup_torch_env({"TORCHFT_LIGHTHOUSE": lighthouse})
            crash_at = STEPS // 2 if (replica, attempt) == (1, 0) else None
            weights = await procs.spawn("trainer", Trainer).train.call_one(replica, crash_at)
            print(f"replica {replica} finished on attempt {attempt}: weights sum to {weights:.6f}")
            return
        except meshctl.MeshError as error:
            print(f"replica {replica} failed: {str(error).splitlines()[0]}")
        finally:
            await procs.stop()
    raise SystemExit(f"replica {replica} failed {ATTEMPTS} times")


async def main() -> None:
    Job = meshctl.SlurmJob if "slurm" in sys.argv else meshctl.LocalJob
    with Job({f"replica_{i}": 1 for i in range(REPLICAS)}, spares=1) as job:
        lighthouse = job.state().replica_0.start_lighthouse(min_replicas=REPLICAS)
        await asyncio.gather(*(keep_alive(job, i, lighthouse.address) for i in range(REPLICAS)))


asyncio.run(main())
