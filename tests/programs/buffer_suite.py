"""What RDMABuffer must do on any channel. It runs inside actors, and needs no torch.

Usage: python buffer_suite.py LocalJob|SlurmJob CHANNEL
"""

import hashlib
import os
import pickle
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import meshctl
from meshctl import ConfigError, MeshError, RDMABatch, RDMABuffer, SupervisionError

MIB = 1 << 20
JOB, CHANNEL = sys.argv[1:]


def noise(size, seed=0):
    return bytearray((random.Random(seed).randbytes(4099) * (size // 4099 + 1))[:size])


def digest(data):
    return hashlib.md5(data).hexdigest()


def refused(kind, words, action):
    try:
        action()
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} about {words!r}")


class Owner(meshctl.Actor):
    @meshctl.endpoint
    def offer(self, size, seed=0, **options):
        self.data = noise(size, seed)
        return RDMABuffer(self.data, **options)

    @meshctl.endpoint
    def offer_and_forget(self):
        return RDMABuffer(bytes(noise(MIB)))

    @meshctl.endpoint
    def digest(self):
        return digest(self.data)

    @meshctl.endpoint
    def drop_then_digest(self, buffer):
        buffer.drop().get()
        return digest(self.data)

    @meshctl.endpoint
    def freeze(self, seconds):
        os.system(f"(kill -STOP {os.getpid()}; sleep {seconds}; kill -CONT {os.getpid()}) &")

    @meshctl.endpoint
    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)


def sizes(owner):
    for size in (0, 1, 4095, 4097, MIB, 5 * MIB + 3):
        buffer, local = owner.offer.call_one(size).get(), bytearray(size)
        assert len(pickle.dumps(buffer)) < 400
        done = buffer.read_into(local).get()
        assert (done.channel, done.nbytes, local == noise(size)) == (CHANNEL, size, True), done
        assert buffer.write_from(bytes(noise(size, 1))).get().channel == CHANNEL
        assert owner.digest.call_one().get() == digest(noise(size, 1))
        buffer.drop().get()


def offsets_and_batches(owner):
    buffer, expected = owner.offer.call_one(MIB).get(), noise(MIB)
    local, batch = bytearray(MIB), RDMABatch()
    for at in range(0, MIB, MIB // 32):
        batch.read_into(buffer, memoryview(local)[at : at + MIB // 32], offset=at)
    assert (batch.submit().get().nbytes, local == expected) == (MIB, True)
    buffer.write_from(b"patch", offset=1001).get()
    expected[1001:1006] = b"patch"
    kept = RDMABuffer(local)
    for _ in range(2):
        buffer.read_into(kept).get()
    assert local == expected


def a_buffer_keeps_its_memory_alive(owner):
    buffer = owner.offer_and_forget.call_one().get()
    owner.offer.call_one(MIB, 5).get()
    buffer.read_into(local := bytearray(MIB)).get()
    assert (local == noise(MIB), buffer.read_only) == (True, True)


def bad_use_changes_nothing(owner):
    buffer = owner.offer.call_one(100, read_only=True).get()
    refused(ConfigError, "has 100 bytes", lambda: buffer.read_into(bytearray(99)))
    refused(ConfigError, "do not fit", lambda: buffer.read_into(bytearray(10), offset=91))
    refused(ConfigError, "read-only memory", lambda: buffer.read_into(bytes(100)))
    refused(
        ConfigError, "not contiguous", lambda: buffer.read_into(memoryview(bytearray(200))[::2])
    )
    refused(ConfigError, "read-only", lambda: buffer.write_from(bytes(100)))
    buffer.read_only, buffer.nbytes = False, 200  # the owner does not take a handle's word
    refused(MeshError, "read-only", buffer.write_from(bytes(100), offset=0).get)
    refused(MeshError, "outside", buffer.read_into(bytearray(200)).get)
    buffer.drop().get()
    refused(MeshError, "dropped", buffer.read_into(local := bytearray(100), offset=0).get)
    assert (local, owner.digest.call_one().get()) == (bytes(100), digest(noise(100)))
    assert "torch" not in sys.modules


def nothing_is_written_after_a_drop(owner):
    buffer, writing = owner.offer.call_one(4 * MIB).get(), threading.Event()
    versions = [noise(4 * MIB, seed) for seed in (1, 2, 3)]

    def write_on():
        while True:
            for version in versions:
                buffer.write_from(version).get()
                writing.set()

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(refused, MeshError, "dropped", write_on)
        assert writing.wait(60)
        at_the_drop = owner.drop_then_digest.call_one(buffer).get()
        writer.result()
    assert owner.digest.call_one().get() == at_the_drop


def nothing_is_written_after_a_timeout(owner):
    buffer, local = owner.offer.call_one(MIB).get(), bytearray(MIB)
    buffer.read_into(bytearray(MIB)).get()
    owner.freeze.broadcast(3)
    deadline = time.monotonic() + 30
    while True:  # until the owner has frozen
        try:
            buffer.read_into(bytearray(1), offset=0, timeout=0.3).get()
        except TimeoutError:
            break
        assert time.monotonic() < deadline
    refused(TimeoutError, "timed out", buffer.write_from(bytes(MIB), timeout=0.2).get)
    refused(TimeoutError, "timed out", lambda: buffer.read_into(local).get(timeout=0.2))
    assert buffer.read_into(bytearray(MIB)).get().channel == CHANNEL
    assert (local, owner.digest.call_one().get()) == (bytes(MIB), digest(noise(MIB)))


def a_dead_owner(owner):
    buffer = owner.offer.call_one(100).get()
    buffer.read_into(bytearray(100)).get()
    refused(SupervisionError, "SIGKILL", owner.die.call_one().get)
    for _ in range(2):
        refused(SupervisionError, "is gone", buffer.read_into(bytearray(100)).get)


CASES = [
    sizes,
    offsets_and_batches,
    a_buffer_keeps_its_memory_alive,
    bad_use_changes_nothing,
    nothing_is_written_after_a_drop,
    nothing_is_written_after_a_timeout,
    a_dead_owner,
]


class Peer(meshctl.Actor):
    @meshctl.endpoint
    def run(self, case, owner):
        case(owner)


if __name__ == "__main__":
    with getattr(meshctl, JOB)({"a": 2}, recovery={"host_timeout": 30}) as job:
        procs = job.state().a.spawn_procs(env={"MESHCTL_CHANNELS": CHANNEL})
        owner, peer = procs.slice(hosts=0).spawn("o", Owner), procs.slice(hosts=1).spawn("p", Peer)
        for case in CASES:
            peer.run.call_one(case, owner).get(timeout=200)
            print("passed", case.__name__, flush=True)
