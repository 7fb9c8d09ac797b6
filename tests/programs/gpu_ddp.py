"""Plain DDP for `make gpu`, which trains until it is stopped. Nothing here imports meshctl.

At its first step, each rank says how it was started in the file start.INCARNATION.RANK. A rank that
hangs first writes the line at which it does to the file `planted`.
"""

import argparse
import itertools
import json
import os
import sys
import time
from pathlib import Path

IS_WARM = "torch" in sys.modules
STEP_SECONDS, BAD_STEP = 0.02, 10


def main():
    import one_gpu
    import torch
    import torch.distributed as dist

    parser = argparse.ArgumentParser()
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("backend", choices=["nccl", "gloo"])
    parser.add_argument("--hang", type=int, metavar="RANK")
    parser.add_argument("--slow", type=int, metavar="RANK")
    args = parser.parse_args()
    rank, incarnation = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]

    device = one_gpu.take(args.device)
    dist.init_process_group(args.backend)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    ranks = torch.ones(1, device=device)
    dist.all_reduce(ranks)

    for step in itertools.count(1):
        time.sleep(STEP_SECONDS)
        loss = model(torch.randn(8, 64, device=device)).square().mean()
        if rank == args.slow:
            one_gpu.lag(device)
        if (rank, step) == (args.hang, BAD_STEP):
            Path("planted").write_text(str(sys._getframe().f_lineno + 1))
            time.sleep(1e6)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # under NCCL the host waits here, in no call of torch.distributed
        if step == 1:
            start = {"is_warm": IS_WARM, "device": loss.device.type, "ranks": ranks.item()}
            draft = Path(f"draft.{rank}")
            draft.write_text(json.dumps(start))
            draft.replace(f"start.{incarnation}.{rank}")


if __name__ == "__main__":
    main()
