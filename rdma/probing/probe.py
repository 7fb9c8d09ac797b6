"""One end of a probe: real verbs traffic, with the bytes compared, timed and counted."""

import contextlib
import ctypes
import logging
import mmap
import os
import threading
import time
from collections.abc import Iterator

from msgspec import Struct

from meshctl import process_log, text
from meshctl.errors import FabricError
from meshctl.rdma.host import counters, inventory
from meshctl.rdma.verbs import Access, Device, Opcode, Region, VerbsError, causes
from meshctl.rdma.verbs.causes import CompletionError
from meshctl.rdma.verbs.channel import Channel, LocalPort, QueuePairAddress

log = logging.getLogger(__name__)

LARGE = 1 << 20  # the longest message
_SMALL = 64  # fits one packet at any MTU
_LATENCY_SAMPLES = 5  # of which the median counts
_FULL_PACKETS = 4  # in the message that shows whether the path carries the MTU
_ACK_TIMEOUT, _RETRIES = 16, 3  # a dead path shows after about 1.1 s
_DEADLINE = 10.0  # for a completion, should the adapter never report the dead path

# Messages grow towards LARGE. Past _MIN_STREAM_SIZE, one that takes over _MESSAGE_SECONDS grows no
# more, or a slow link would time out and look dead.
_GROWTH = 4
_MIN_STREAM_SIZE = 64 << 10
_MESSAGE_SECONDS = 0.02
_STREAM_SECONDS = 0.2
# WRITEs in flight. A slow link gets fewer, so that the last does not time out in the queue.
_DEPTH, _SLOW_LINK_DEPTH = 16, 4
_FAST_MESSAGE_SECONDS = 0.001

_GRH = 40  # room that precedes every received datagram
_LENGTH_BYTES = 2  # each of our datagrams starts with its length
_DATAGRAM_TRIES = 3  # nothing resends a datagram for us
_ECHO_SECONDS = 1.0  # that each try waits
_STOP_CHECK_SECONDS = 0.02  # how soon the echoing thread notices that it should stop

_PATTERN_PERIOD = 4099  # a prime, so no multiple of any MTU: a misplaced packet shows
_SENT, _RECEIVED = 0, 1  # work request ids


class Target(Struct, frozen=True):
    endpoint: QueuePairAddress
    address: int
    rkey: int
    stream_rkey: int | None = None  # of the same memory, with relaxed ordering


class Measurement(Struct, frozen=True):
    gbps: float | None = None
    latency_us: float | None = None
    mtu: int | None = None


class ProbeError(FabricError):
    def __init__(self, code: str, detail: str) -> None:
        super().__init__(detail)
        self.code = code


class ProbeEnd:
    """A queue pair and its memory: the first half is sent from, the second received into."""

    def __init__(self, device: Device, local: LocalPort, *, datagrams: bool) -> None:
        self._datagrams = datagrams
        self._folder = inventory.port_folder(local.device, local.port)
        self._before = counters.read(self._folder)
        self._memory = mmap.mmap(-1, 2 * LARGE)
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        with contextlib.ExitStack() as stack:
            access = Access.LOCAL_WRITE if datagrams else Access.ALL  # older EFA refuses more
            self._region = device.register(self._base, 2 * LARGE, access)
            stack.callback(self._region.close)
            self._channel = Channel(device, local, _DEPTH, datagrams=datagrams)
            self._stream_region = self._region if datagrams else self._relaxed(device, stack)
            stack.callback(self._channel.qp.close)
            self._cleanup = stack.pop_all()
        keys = self._region.rkey, self._stream_region.rkey
        self.target = Target(self._channel.endpoint, self._base + LARGE, *keys)

    def _relaxed(self, device: Device, stack: contextlib.ExitStack) -> Region:
        """The memory as NCCL registers it, since strict PCIe ordering can halve the bandwidth.

        Only the stream uses it. Bytes that are compared must land in order.
        """
        with process_log.tolerate(log, "use relaxed ordering", VerbsError, level=logging.INFO):
            region = device.register(self._base, 2 * LARGE, Access.ALL_RELAXED)
            stack.callback(region.close)
            return region
        return self._region

    def connect(self, peer: Target, *, passive: bool) -> None:
        self._peer = peer
        self._channel.connect(peer.endpoint, timeout=_ACK_TIMEOUT, retries=_RETRIES)
        if self._datagrams:
            self._expect_datagram()
        if self._datagrams and passive:
            stop = threading.Event()
            echo = threading.Thread(target=self._echo, args=(stop,), daemon=True)
            echo.start()
            self._cleanup.callback(echo.join)
            self._cleanup.callback(stop.set)

    def run(self, *, brief: bool) -> Measurement:
        """Exercise the path to the peer, or raise ProbeError. `brief` stops after full packets."""
        mtu = self._channel.mtu
        exchange = self._ping if self._datagrams else self._write_and_read
        exchange(_SMALL)  # the first is slow, and is not timed
        samples = sorted(exchange(_SMALL) for _ in range(_LATENCY_SAMPLES))
        latency_us = round(samples[_LATENCY_SAMPLES // 2] * 1e6, 1)
        size = mtu if self._datagrams else _FULL_PACKETS * mtu
        with _silence_means("mtu-black-hole", f"{_SMALL} B arrive, but packets of {mtu} B do not"):
            seconds = exchange(size)
        if brief or self._datagrams:  # Python cannot fill a link one packet at a time
            return Measurement(None, latency_us, mtu)
        with _silence_means("link-errors", "short messages arrive, but long ones break off"):
            while size < LARGE and (seconds < _MESSAGE_SECONDS or size < _MIN_STREAM_SIZE):
                size = min(LARGE, _GROWTH * size)
                seconds = exchange(size)
            depth = _DEPTH if seconds < _FAST_MESSAGE_SECONDS else _SLOW_LINK_DEPTH
            gbps = self._stream(size, depth)
        return Measurement(gbps, latency_us, mtu)

    def close(self) -> dict[str, int]:
        """Release everything, and return the error counters that grew meanwhile."""
        self._cleanup.close()
        return counters.growth(self._before, counters.read(self._folder))

    def _post(self, opcode: Opcode, offset: int, size: int) -> None:
        peer = self._peer
        self._channel.qp.post(
            opcode, _SENT, self._base + offset, size, self._region.lkey, peer.address, peer.rkey
        )

    def _complete(self) -> int:
        """Wait for at least one request to complete, and return how many did."""
        done = self._channel.wait(_DEADLINE)
        try:
            causes.check(done)
        except CompletionError as error:
            raise ProbeError(error.code, str(error)) from None
        if not done:
            raise ProbeError("unreachable", f"no completion within {_DEADLINE:g} s")
        return len(done)

    def _write_and_read(self, size: int) -> float:
        """WRITE fresh bytes, READ them back and compare. Returns the WRITE's seconds."""
        self._memory[:size] = sent = _pattern(size)
        start = time.perf_counter()
        self._post(Opcode.WRITE, 0, size)
        self._complete()
        seconds = time.perf_counter() - start
        self._post(Opcode.READ, LARGE, size)
        self._complete()
        _compare(sent, self._memory[LARGE : LARGE + size])
        return seconds

    def _stream(self, size: int, depth: int) -> float:
        """Keep `depth` WRITEs in flight for a while, and return their Gb/s."""
        posted = done = 0
        peer, post = self._peer, self._channel.qp.post
        lkey = self._stream_region.lkey
        rkey = peer.rkey if peer.stream_rkey is None else peer.stream_rkey
        start = time.perf_counter()
        while not posted or time.perf_counter() - start < _STREAM_SECONDS:
            while posted - done < depth:
                post(Opcode.WRITE, _SENT, self._base, size, lkey, peer.address, rkey)
                posted += 1
            done += self._complete()
        while done < posted:
            done += self._complete()
        bits = done * size * 8
        gbps = bits / (time.perf_counter() - start) / 1e9
        return float(f"{gbps:.4g}")

    def _expect_datagram(self) -> None:
        room = _GRH + self._channel.mtu
        self._channel.qp.post_receive(_RECEIVED, self._base + LARGE, room, self._region.lkey)

    def _received(self, seconds: float) -> bytes | None:
        """The next datagram, or None if none comes in time."""
        deadline = time.perf_counter() + seconds
        while done := self._channel.wait(deadline - time.perf_counter()):
            causes.check(done)
            if any(completion.wr_id == _RECEIVED for completion in done):
                start = LARGE + _GRH
                length = int.from_bytes(self._memory[start : start + _LENGTH_BYTES])
                data = self._memory[start : start + length]
                self._expect_datagram()
                return data
        return None

    def _ping(self, size: int) -> float:
        """Send a datagram and compare its echo. Returns the round trip's seconds."""
        self._memory[:size] = sent = size.to_bytes(_LENGTH_BYTES) + _pattern(size - _LENGTH_BYTES)
        for _ in range(_DATAGRAM_TRIES):
            start = time.perf_counter()
            self._post(Opcode.SEND, 0, size)
            echo = self._received(_ECHO_SECONDS)
            if echo is not None:
                _compare(sent, echo)
                return time.perf_counter() - start
        raise ProbeError("unreachable", "three datagrams went unanswered")

    def _echo(self, stop: threading.Event) -> None:
        # The sender reports the silence, but only this end knows the reason.
        with process_log.tolerate(log, "echo a datagram", FabricError):
            while not stop.is_set():
                if data := self._received(_STOP_CHECK_SECONDS):
                    self._memory[: len(data)] = data
                    self._post(Opcode.SEND, 0, len(data))


@contextlib.contextmanager
def _silence_means(code: str, detail: str) -> Iterator[None]:
    """Report "unreachable" as `code`: the peer has answered smaller messages, so it is there."""
    try:
        yield
    except ProbeError as error:
        if error.code == "unreachable":
            raise ProbeError(code, detail) from None
        raise


def _pattern(size: int) -> bytes:
    repeats = size // _PATTERN_PERIOD + 1
    return (os.urandom(_PATTERN_PERIOD) * repeats)[:size]


def _compare(sent: bytes, received: bytes) -> None:
    if sent != received:
        wrong = sum(a != b for a, b in zip(sent, received, strict=False))
        raise ProbeError("corrupt-data", f"{wrong} wrong bytes in {text.size(len(sent))}")
