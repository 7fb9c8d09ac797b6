"""An FSDP2 job that saves at every step, and so loses no more than that to a failure.

    meshctl up --set mesh.procs_per_host=2 -- python examples/fsdp_checkpoints.py

It runs under torchrun too, where each save waits for its files.
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import meshctl

WIDTH = 256


class Training:
    """torch.distributed.checkpoint calls these two methods of whatever has them."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.model, self.optimizer = model, optimizer

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        model, optimizer = state["model"], state["optimizer"]
        set_state_dict(
            self.model, self.optimizer, model_state_dict=model, optim_state_dict=optimizer
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    fully_shard(model.to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"training": Training(model, optimizer)}
    checkpoints = meshctl.Checkpointer("checkpoints")

    done = checkpoints.load(state) or 0
    for step in range(done + 1, steps + 1):
        dice = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
        batch = torch.randn(32, WIDTH, generator=dice).to(device)
        loss = nn.functional.mse_loss(model(batch), batch.flip(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        checkpoints.save(state, step)
        meshctl.progress(step, loss=loss)
        if step % 50 == 0 and dist.get_rank() == 0:
            print(f"step {step:4}  loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
