"""Trainers with a planted hang. Usage: hangs.py TRAINER KIND CULPRIT

The culprit is a rank, or under torchft a replica. It hangs once, and first writes the line at which
it does to the file `planted`. Nothing here imports meshctl.
"""

import ctypes
import itertools
import os
import pickle
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

TRAINER, KIND, CULPRIT = sys.argv[1], sys.argv[2], int(sys.argv[3])
ME = int(os.environ["REPLICA_GROUP_ID" if TRAINER == "torchft" else "RANK"])
IS_FIRST_START = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
STEPS, BAD_STEP, BATCH = 12, 6, 2
TIMEOUT = timedelta(seconds=float(os.environ.get("COLLECTIVE_TIMEOUT", 600)))


def hits(kind, step=BAD_STEP, lines_on=1):
    """Whether to hang now, which the caller does so many lines further on."""
    if (kind, ME, step, IS_FIRST_START) != (KIND, CULPRIT, BAD_STEP, True):
        return False
    Path("planted").write_text(str(sys._getframe(1).f_lineno + lines_on))
    return True


def misbehave(step):
    if hits("sleep", step):
        time.sleep(1e6)
    if hits("spin", step):
        while True: pass  # noqa: E701  # fmt: skip
    if hits("gil", step):
        ctypes.PyDLL(None).sleep(10**6)
    if hits("stop", step):
        signal.raise_signal(signal.SIGSTOP)
    lock = threading.Lock()
    lock.acquire()
    if hits("lock", step):
        lock.acquire()


class Data(torch.utils.data.Dataset):
    served = 0

    def __len__(self):
        return 10_000

    def __getitem__(self, _):
        self.served += 1
        if hits("loader", self.served / BATCH):
            time.sleep(1e6)
        if hits("loader-child", self.served / BATCH):
            time.sleep(1e6)
        return {"x": torch.randn(8)}


class Net(torch.nn.Module):
    step = 0

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))

    def forward(self, x):
        self.step += 1
        hidden = self.layers[0](x)
        hidden.register_hook(self.on_the_way_back)
        misbehave(self.step)
        return {"loss": self.layers[1](hidden).pow(2).mean()}

    def on_the_way_back(self, _):
        if hits("backward", self.step):
            time.sleep(1e6)


CHILDREN = int(KIND == "loader-child")


def batches():
    loader = torch.utils.data.DataLoader(Data(), BATCH, num_workers=CHILDREN)
    return zip(range(1, STEPS + 1), loader, strict=False)


def plain():
    if hits("before-init"):
        time.sleep(1e6)
    dist.init_process_group("gloo", timeout=TIMEOUT)
    if hits("before-step"):
        time.sleep(1e6)
    net, metrics = Net(), dist.new_group()
    pairs = [dist.new_group([first, first + 1]) for first in range(0, dist.get_world_size(), 2)]
    if TRAINER == "fsdp":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*net.layers, net):
            fully_shard(module, mesh=mesh)
    else:
        net = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(net.parameters())
    for step, batch in batches():
        net(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        if hits("subgroup", step):
            time.sleep(1e6)
        dist.all_reduce(torch.ones(1), group=pairs[ME // 2])
        if hits("extra", step):
            dist.barrier(group=metrics)
        if hits("mismatch", step):
            dist.broadcast(torch.ones(1), src=0 if ME else 1)
        if KIND == "skip" and not hits("skip", step, lines_on=2):
            dist.all_reduce(torch.ones(1), group=metrics)
        dist.barrier()
    if hits("at-exit"):
        time.sleep(1e6)
    dist.destroy_process_group()


def hugging_face():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        dataloader_num_workers=CHILDREN,
        save_strategy="no",
        use_cpu=True,
    )
    Trainer(Net(), arguments, train_dataset=Data()).train()


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(**batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    nodes = int(os.environ["WORLD_SIZE"]) // devices
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        strategy="ddp", devices=devices, num_nodes=nodes, max_steps=STEPS, **quiet
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(Data(), BATCH, num_workers=CHILDREN))


def with_torchft():
    import torchft

    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=TIMEOUT),
        load_state_dict=net.load_state_dict,
        state_dict=net.state_dict,
        min_replica_size=1,
        replica_id=f"replica_{ME}",
        timeout=TIMEOUT,
    )
    # The others go on without a replica that is stopped, and must outlast our look at it.
    for step, batch in itertools.cycle(batches()) if KIND == "stop" else batches():
        if hits("between-steps", step):
            time.sleep(1e6)
        manager.start_quorum()
        net(**batch)["loss"].backward()
        for parameter in net.parameters():
            manager.allreduce(parameter.grad).wait()
        if manager.should_commit():
            optimizer.step()
    manager.shutdown(wait=False)


def dump_on_request():
    """For torch's own analyser. gloo records no group's members, so they are filled in."""
    while not Path("traces").exists():
        time.sleep(0.2)
    trace = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())
    groups = dist.distributed_c10d._world.pg_map
    trace["pg_config"] = {
        group.group_name: {
            "name": group.group_name,
            "desc": group.group_desc,
            "ranks": str(dist.get_process_group_ranks(group)),
        }
        for group in groups
    }
    Path(f"traces/rank_{ME}").write_bytes(pickle.dumps(trace))


if "OFFER_TRACES" in os.environ:
    threading.Thread(target=dump_on_request, daemon=True).start()
{"hf": hugging_face, "lightning": with_lightning, "torchft": with_torchft}.get(TRAINER, plain)()
