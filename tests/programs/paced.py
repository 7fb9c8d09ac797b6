"""Plain DDP with steps of a known time, and troubles of a known cost.

Each rank appends the start and end of each step to steps.RANK. meshctl is imported only on request.
"""

import argparse
import contextlib
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("steps", type=int)
parser.add_argument("seconds", type=float)
parser.add_argument("--optimizer", default="Adam")
parser.add_argument("--width", type=int, default=8, help="the number of weights")
parser.add_argument("--progress", action="store_true")
parser.add_argument("--save-every", type=int, default=10**9)
parser.add_argument("--save-seconds", type=float, default=0, help="which rank 0 alone takes")
parser.add_argument("--evaluate", type=float, nargs=2, metavar=("STEP", "SECONDS"), default=[0, 0])
parser.add_argument("--phase", type=float, help="mark the evaluation, with this timeout")
parser.add_argument("--slow", default="", help="a rank, or a host")
parser.add_argument("--slow-in", choices=["data", "forward", "backward"], default="forward")
parser.add_argument("--slow-from", type=int, default=1)
parser.add_argument("--slow-by", type=float, default=0.2)
parser.add_argument("--fault", nargs="*", default=[], help="STEP:kill|hang|nan, one for each start")
args = parser.parse_args()
rank, start = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
is_slow = args.slow in (str(rank), os.environ.get("MESHCTL_HOST"))
fault = args.fault[start] if args.fault[start:] and rank == 1 else ""
if args.progress or args.phase:
    import meshctl


def spend(part, seconds=0.0):
    is_late = is_slow and args.slow_in == part and step >= args.slow_from
    if seconds := seconds + is_late * args.slow_by * args.seconds:
        time.sleep(seconds)


class Data(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            spend("data")
            yield torch.ones(4, args.width) / args.width


dist.init_process_group("gloo")
net = torch.nn.Linear(args.width, 1)
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = getattr(torch.optim, args.optimizer)(net.parameters(), 0.001)
checkpoint, done = Path("checkpoint.pt"), 0
if checkpoint.exists():
    done, weights, state = torch.load(checkpoint)
    net.load_state_dict(weights)
    optimizer.load_state_dict(state)
loader = iter(torch.utils.data.DataLoader(Data(), batch_size=None))
with Path(f"steps.{rank}").open("a", buffering=1) as record:
    for step in range(done + 1, args.steps + 1):
        began = time.time()
        if fault == f"{step}:kill":
            signal.raise_signal(signal.SIGKILL)
        if fault == f"{step}:hang":
            time.sleep(1e6)
        loss = model(next(loader)).pow(2).mean()
        spend("forward", args.seconds)
        if is_slow:
            loss.register_hook(lambda _: spend("backward"))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if args.progress:
            meshctl.progress(step, loss=loss * float("nan") if fault == f"{step}:nan" else loss)
        print(step, began, time.time(), file=record)
        if step % args.save_every == 0 and rank == 0:
            torch.save((step, net.state_dict(), optimizer.state_dict()), checkpoint)
            time.sleep(args.save_seconds)
        if step == args.evaluate[0] and rank == 0:
            with (
                meshctl.phase("evaluation", args.phase) if args.phase else contextlib.nullcontext()
            ):
                time.sleep(args.evaluate[1] if start == 0 else 0)
dist.destroy_process_group()
