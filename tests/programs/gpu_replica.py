"""A torchft replica for `make gpu`, which trains until it is stopped.

It logs its commits as ft_trainer.py does. Each start has random weights of its own, so only healing
can make the replicas' hashes equal.
"""

import argparse
import hashlib
import json
import os
import time
from datetime import timedelta
from pathlib import Path

import one_gpu
import torch
import torchft

import meshctl

STEP_SECONDS = 0.05
TIMEOUT = timedelta(seconds=20)

parser = argparse.ArgumentParser()
parser.add_argument("device", choices=["cuda", "cpu"])
parser.add_argument("backend", choices=["nccl", "gloo"])
parser.add_argument("--rdma-transport", action="store_true", help="heal through meshctl")
parser.add_argument("--slow", type=int, metavar="REPLICA")
args = parser.parse_args()
replica = int(os.environ["REPLICA_GROUP_ID"])

device = one_gpu.take(args.device)
layers = torch.nn.Linear(128, 256), torch.nn.GELU(), torch.nn.Linear(256, 128)
net = torch.nn.Sequential(*layers).to(device)
optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4)  # its state is on both device and host


def save():
    return {"net": net.state_dict(), "optimizer": optimizer.state_dict()}


def load(state):
    net.load_state_dict(state["net"])
    optimizer.load_state_dict(state["optimizer"])


def forward():
    batch = torch.randn(32, 128, device=device)
    return (net(batch) - batch).square().mean()


forward().backward()  # CUDA loads its libraries now, and not while the peers' timeouts run
transport = meshctl.RDMATransport(into=save) if args.rdma_transport else None
group = torchft.ProcessGroupNCCL if args.backend == "nccl" else torchft.ProcessGroupGloo
manager = torchft.Manager(
    pg=group(timeout=TIMEOUT),
    state_dict=save,
    load_state_dict=load,
    checkpoint_transport=transport,
    min_replica_size=1,
    replica_id=f"replica_{replica}",
    timeout=TIMEOUT,
)

Path("commits").mkdir(exist_ok=True)
with Path(f"commits/replica{replica}_rank0.jsonl").open("a", buffering=1) as log:
    while True:
        manager.start_quorum()  # it heals meanwhile, as is torchft's default
        optimizer.zero_grad()
        loss = forward()
        time.sleep(STEP_SECONDS)
        manager.wait_quorum()  # so healing ends between the two passes, as a large model's may
        loss.backward()
        own = [parameter.grad for parameter in net.parameters()]
        if replica == args.slow:
            one_gpu.lag(device)
        flat = torch.nn.utils.parameters_to_vector(own)
        manager.allreduce(flat).wait()
        torch.nn.utils.vector_to_parameters(flat, own)
        if manager.should_commit():
            optimizer.step()
            weights = torch.nn.utils.parameters_to_vector(net.parameters()).detach()
            commit = {
                "event": "commit",
                "time": time.time(),
                "pid": os.getpid(),
                "step": manager.current_step(),
                "participants": manager.num_participants(),
                "device": weights.device.type,
                "hash": hashlib.sha256(weights.cpu().numpy().tobytes()).hexdigest()[:16],
                "channel": getattr(transport and transport.last_transfer, "channel", None),
            }
            print(json.dumps(commit), file=log)
