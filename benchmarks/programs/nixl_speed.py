"""nixl_speed.py MIB ROUNDS: what buffer_speed.py measures, with NIXL over the UCX_TLS given."""

import json
import multiprocessing
import os
import statistics
import sys
import time

import torch
from nixl_cu12._api import nixl_agent, nixl_agent_config

size, rounds = int(sys.argv[1]) << 20, int(sys.argv[2])


def end(name, fill):
    agent = nixl_agent(name, nixl_agent_config(backends=["UCX"]))
    data = torch.full([size], fill, dtype=torch.uint8)
    return agent, data, agent.register_memory([data]).trim()


def own(pipe):
    agent, _data, ranges = end("owner", 1)
    pipe.send((agent.get_agent_metadata(), agent.get_serialized_descs(ranges)))
    while pipe.recv():
        pipe.send(time.process_time())
    os._exit(0)


def measure(pipe):
    agent, data, ours = end("peer", 0)
    metadata, described = pipe.recv()
    owner, theirs = agent.add_remote_agent(metadata), agent.deserialize_descs(described)

    def move(operation):
        start = time.perf_counter()
        transfer = agent.initialize_xfer(operation, ours, theirs, owner)
        state = agent.transfer(transfer)
        while state == "PROC":
            state = agent.check_xfer_state(transfer)
        assert state == "DONE"
        agent.release_xfer_handle(transfer)
        return time.perf_counter() - start

    def cpu():
        pipe.send(True)
        return pipe.recv() + time.process_time()

    figures = {}
    for verb, operation in {"read_into": "READ", "write_from": "WRITE"}.items():
        move(operation)
        used = cpu()
        seconds = [move(operation) for _ in range(rounds)]
        figures[f"{verb} Gb/s"] = size * 8 / 1e9 / statistics.median(seconds)
        figures[f"{verb} CPU s/GiB"] = (cpu() - used) * 2**30 / size / rounds
    assert data.min() == 1
    pipe.send(False)
    print(json.dumps(figures), flush=True)
    os._exit(0)  # NIXL may crash as it is torn down


if __name__ == "__main__":
    here, there = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=own, args=[there], daemon=True).start()
    measure(here)
