"""Transfers over verbs while a test breaks the fabric. It waits for a line before each step."""

import hashlib
import os
import resource
import sys

import meshctl

SIZE = 24 << 20


class End(meshctl.Actor):
    def __init__(self):
        self.data = bytearray(SIZE)

    @meshctl.endpoint
    def offer(self):
        return meshctl.RDMABuffer(self.data)

    @meshctl.endpoint
    def digest(self):
        return hashlib.md5(self.data).hexdigest()

    @meshctl.endpoint
    def write_with_little_memory(self, buffer):
        os.environ["MESHCTL_RDMA"] = "require"
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (1 << 20, resource.RLIM_INFINITY))
        try:
            return buffer.write_from(self.data).get()
        except meshctl.FabricError as error:
            return error
        finally:
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
            del os.environ["MESHCTL_RDMA"]

    @meshctl.endpoint
    def begin(self, buffer):
        self.data[:] = os.urandom(4096) * (SIZE // 4096)
        buffer.write_from(b"x", offset=0).get()  # joins the rails
        self.transfer = buffer.write_from(self.data, timeout=200)

    @meshctl.endpoint
    def finish(self):
        return self.transfer.get().channel


# Root may lock any amount of memory, so the agents give that right up.
setup = [f"exec setpriv --bounding-set -ipc_lock {sys.executable} -P -m meshctl.agent"]
with meshctl.SlurmJob({"a": 2}, setup=setup, recovery={"host_timeout": 30}) as job:
    ends = job.state().a.spawn_procs(env={"PYTHONWARNINGS": "ignore"}).spawn("end", End)
    owner, peer = ends.slice(hosts=0), ends.slice(hosts=1)
    buffer = owner.offer.call_one().get()

    def finish():
        channel, digests = peer.finish.call_one().get(), ends.digest.call().get().values()
        print(channel, "intact" if len(set(digests)) == 1 else "damaged", flush=True)

    print("memlock:", peer.write_with_little_memory.call_one(buffer).get(), flush=True)
    input()
    peer.begin.call_one(buffer).get()
    print("writing", flush=True)
    input()
    finish()
    input()
    peer.begin.call_one(buffer).get()
    finish()
