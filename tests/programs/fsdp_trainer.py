"""FSDP2 with a Checkpointer, for faults at known moments. Rank 0 logs to `steps` and `weights`.

The faults come only at a replica's first start.
"""

import argparse
import hashlib
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import meshctl

parser = argparse.ArgumentParser()
parser.add_argument("steps", type=int)
parser.add_argument("--sleep", type=float, default=0, help="in each step, until `hurry` exists")
parser.add_argument("--hold-at", type=int, help="stand still after that step's save")
parser.add_argument("--die-in-save", type=int, help="the last rank, with half of it copied")
parser.add_argument("--write-at", type=int)
args = parser.parse_args()
is_first_start = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.set_num_threads(1)
torch.manual_seed(0)
model = fully_shard(nn.Sequential(nn.Linear(64, 257), nn.Tanh(), nn.Linear(257, 1)))
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
dice = torch.Generator().manual_seed(rank)


class Progress:
    def state_dict(self):
        weights, moments = get_state_dict(model, optimizer)
        return {"weights": weights, "moments": moments, f"dice{rank}": dice.get_state()}

    def load_state_dict(self, state):
        set_state_dict(
            model, optimizer, model_state_dict=state["weights"], optim_state_dict=state["moments"]
        )
        dice.set_state(state[f"dice{rank}"])


def copy_half_and_die(targets, sources, **_):
    for target, source in list(zip(targets, sources, strict=True))[::2]:
        target.copy_(source)
    os.kill(os.getpid(), signal.SIGKILL)


state = {"progress": Progress(), "schedule": schedule}
checkpoints = meshctl.Checkpointer("checkpoints")
for step in range((checkpoints.load(state) or 0) + 1, args.steps + 1):
    batch = torch.randn(16, 64, generator=dice)
    nn.functional.mse_loss(model(batch), batch[:, :1]).backward()
    time.sleep(0 if Path("hurry").exists() else args.sleep)
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    if rank == 0:
        with Path("steps").open("a") as log:
            print(step, file=log)
    if is_first_start and step == args.die_in_save and rank == world - 1:
        torch._foreach_copy_ = copy_half_and_die
    checkpoints.save(state, step, write=step == args.write_at)
    meshctl.progress(step)
    if is_first_start and step == args.hold_at:
        Path(f"held{rank}").touch()
        signal.pause()

weights = b"".join(each.full_tensor().detach().numpy().tobytes() for each in model.parameters())
if rank == 0:
    Path("weights").write_text(hashlib.sha256(weights).hexdigest())
dist.destroy_process_group()
