"""A trainer that uses everything that meshctl patches, and prints what it saw as JSON.

python -m meshctl.worker.shim use_upstream.py
"""

import json
import logging
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft
from torchft.coordination import LighthouseServer

from meshctl.worker import reports, watcher
from meshctl.worker.compat import torch as torch_compat

TIMEOUT = timedelta(seconds=30)
seen = {}


def recording(into):
    def record(entry):
        into.append(entry)
        return True

    return record


def step(manager, before_allreduce=lambda: None):
    manager.start_quorum()
    manager.wait_quorum()
    before_allreduce()
    manager.allreduce(torch.ones(1)).wait()
    return manager.should_commit()


def counts_as_waiting(wait, release):
    """Whether the heartbeat says "waiting for peers" while `wait` blocks, until `release`."""
    verdicts = []

    def watch():
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline and verdicts[-5:] != [True] * 5:
            verdicts.append(watcher._main_thread_waits_for_peers())
            time.sleep(0.01)
        release()

    threading.Thread(target=watch).start()
    wait()
    return verdicts[-1]


def new_manager(lighthouse, **options):
    return torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=TIMEOUT),
        load_state_dict=lambda state: None,
        state_dict=dict,
        min_replica_size=1,
        init_sync=False,
        lighthouse_addr=f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}",
        **options,
    )


# Make this a build without NCCL, and note Manager's warnings before and after our filter.
vars(torch._C._distributed_c10d).pop("_reset_fr_recording_nccl", None)
logged, shown, commits = [], [], []
logging.getLogger("torchft.manager").filters.insert(0, recording(logged))
logging.getLogger("torchft.manager").addFilter(recording(shown))
logging.getLogger("torchft_commits").addFilter(recording(commits))

store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), timeout=TIMEOUT)
lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=1)
manager = new_manager(lighthouse)
seen["manager address"] = store.get("manager_addr").decode()
seen["healing address"] = manager._checkpoint_transport.metadata()
seen["committed"] = [
    step(manager),
    step(manager, lambda: signal.raise_signal(reports.FAULT_SIGNALS["abort"])),
    step(manager),
]
seen["records"] = [[r.step, r.quorum_id, r.commit_result] for r in commits]
seen["noise"] = [
    any("flight recorder" in record.getMessage() for record in records)
    for records in (logged, shown)
]
manager.shutdown()

# A quorum of two, which the first waits for until the second asks too. They need new stores: this
# lighthouse gives out the same quorum ids, under which the old store has a dead peer's address.
pair_lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=2)
stores = [dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) for _ in range(2)]
first = new_manager(pair_lighthouse, store_port=stores[0].port, hostname="127.0.0.1")
second = new_manager(pair_lighthouse, store_port=stores[1].port)
seen["own address"] = stores[0].get("manager_addr").decode()
first.start_quorum()
seen["waits for quorum"] = counts_as_waiting(first.wait_quorum, second.start_quorum)
second.wait_quorum()
seen["waits for collective"] = counts_as_waiting(
    lambda: first.allreduce(torch.ones(1)).wait(), lambda: second.allreduce(torch.ones(1)).wait()
)

groups = {}


def join(rank):
    client = dist.TCPStore("127.0.0.1", store.port)  # a client serves one thread at a time
    groups[rank] = dist.ProcessGroupGloo(dist.PrefixStore("plain", client), rank, 2, TIMEOUT)


(joining := threading.Thread(target=join, args=[1])).start()
dist.init_process_group("gloo", store=dist.PrefixStore("world", store), rank=0, world_size=1)
join(0)
joining.join()
seen["waits in torch.distributed"] = counts_as_waiting(
    lambda: dist.all_reduce(torch.ones(1), group=groups[0]),
    lambda: groups[1].allreduce([torch.ones(1)]).wait(),
)

torch.manual_seed(0)
torch_compat.reseed()
seen["seed"] = torch.initial_seed()
seen["gloo devices"] = torch_compat.backend_devices("gloo")

logging.disable(logging.INFO)
first.should_commit()

print(json.dumps(seen))
sys.stdout.flush()
os._exit(0)  # without waiting for the servers' threads
