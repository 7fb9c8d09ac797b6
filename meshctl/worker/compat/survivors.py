"""Keeping a torchft replica alive, and moving, when a peer dies in the middle of a step.

The agent tells which replicas are lost. A process group that has one of them is cut, which fails
its collectives, so that Manager discards the step. Nothing is raised in the script.
"""

import contextlib
import functools
import inspect
import json
import math
import os
import socket
import sys
import threading
import time
import urllib.parse
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from meshctl.worker import watcher
from meshctl.worker.compat import sockets
from meshctl.worker.compat.patch import Patch, expect
from meshctl.worker.compat.torchft import TORCHFT

FREE_SURVIVORS = Patch(
    TORCHFT,
    "free survivors",
    loss="when a replica dies, the others may wait out their collective's timeout",
    workaround="give the process group a short timeout",
)
DDP_ERRORS = Patch(
    TORCHFT,
    "DDP errors",
    loss="when a replica dies, torchft's DistributedDataParallel may raise in the others",
    workaround="average gradients with manager.allreduce(tensor).wait()",
)

_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_LOOK_SECONDS, _DIAL_SECONDS = 0.02, 0.5
_STORE_SECONDS = 30  # for a silent host to be given up, with the default host_timeout


class _Members(NamedTuple):
    ids: Sequence[str] = ()
    granted_at: float = 0


class _Connected(NamedTuple):
    members: _Members
    cut: Callable[[Any], None]  # takes torchft's group


_lost: dict[str, float] = {}  # each breaks the groups that were granted before its time
_connected: "weakref.WeakKeyDictionary[Any, _Connected]" = weakref.WeakKeyDictionary()
_cutting = threading.Lock()  # a group is not configured anew while it is being cut
_latest = threading.local()  # `members` of the quorum that this thread has got


def patch() -> None:
    """Call it once torchft has been imported."""
    torchft = sys.modules["torchft"]
    with FREE_SURVIVORS.guard():
        _note_members(torchft.Manager)
        _follow(torchft.ProcessGroupGloo, _connecting_gloo)
        _follow(torchft.ProcessGroupNCCL, _connecting_nccl)
        watcher.on_lost_replicas.append(_lose)
        _follow_healing()
    with DDP_ERRORS.guard():
        _swallow_errors(torchft.DistributedDataParallel)


def _lose(losses: Collection[str]) -> None:
    """Take in the agent's list of lost replicas.

    A bare id is a dead replica's, and breaks every group that has it. An id with a tab and a stamp
    is of one that may come back, and breaks only the groups granted before we first heard of that.
    """
    global _lost
    now = time.monotonic()
    _lost = {loss: _lost.get(loss, now if "\t" in loss else math.inf) for loss in losses}
    # In a thread of its own, as NCCL's abort can block.
    threading.Thread(target=_cut_the_broken, name="meshctl-survivors", daemon=True).start()


def _cut_the_broken() -> None:
    with FREE_SURVIVORS.guard(), _cutting:
        for group, connected in list(_connected.items()):
            if _has_lost_one(connected.members):
                del _connected[group]
                connected.cut(group)


def _has_lost_one(members: _Members) -> bool:
    since = (loss for loss, told_at in _lost.items() if told_at > members.granted_at)
    return any(loss.partition("\t")[0] in members.ids for loss in since)


class _NotingClient:
    """Stands in for a Manager's client, which is Rust's and cannot be patched."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def _quorum(self, *args: Any, **kwargs: Any) -> Any:
        quorum = self._client._quorum(*args, **kwargs)
        with FREE_SURVIVORS.guard():
            _latest.members = _Members(quorum.replica_ids, time.monotonic())
        return quorum


def _note_members(manager_class: Any) -> None:
    original = manager_class.__init__

    @functools.wraps(original)
    def construct(manager: Any, *args: Any, **kwargs: Any) -> None:
        original(manager, *args, **kwargs)
        with FREE_SURVIVORS.guard():
            expect(hasattr(manager._client, "_quorum"), "Manager's client has no _quorum")
            manager._client = _NotingClient(manager._client)

    manager_class.__init__ = construct


def _follow(group_class: Any, connecting: Any) -> None:
    """Manager configures its group in the thread that has got the quorum, and catches errors."""
    # 0.2 is given the store's address. Later releases find it in their options.
    name = "configure" if hasattr(group_class, "configure") else "reconfigure"
    original = getattr(group_class, name)
    takes = list(inspect.signature(original).parameters)
    expect(takes[1:2] in (["store_addr"], ["opts"]), f"{group_class.__name__}.{name} takes {takes}")

    @functools.wraps(original)
    def configure(group: Any, where: Any, *args: Any, **kwargs: Any) -> Any:
        members = getattr(_latest, "members", _Members())
        with _cutting:
            _connected.pop(group, None)
        with _meeting(members, where), connecting() as cut:
            if _has_lost_one(members):  # it asked for this quorum just before it died
                group.abort(errored=False)  # as configuring does first, so the old one is not used
                raise RuntimeError("a replica of this quorum is lost")
            configured = original(group, where, *args, **kwargs)
        with _cutting:
            _connected[group] = _Connected(members, cut)
        _cut_the_broken()
        return configured

    setattr(group_class, name, configure)


@contextlib.contextmanager
def _meeting(members: _Members, where: Any) -> Iterator[None]:
    """The members meet in the store of one of them, and would wait there for one that is lost."""
    port = None
    with FREE_SURVIVORS.guard():
        store_addr = where if isinstance(where, str) else json.loads(where.handles[0])["store"]
        host, _, number = store_addr.partition("/")[0].rpartition(":")
        port = int(number)
        _await_store((host.strip("[]"), port), members)
    with _hanging_up_if_lost(members, port):
        yield


@contextlib.contextmanager
def _hanging_up_if_lost(members: _Members, port: int | None) -> Iterator[None]:
    """If a member is lost while the block runs, cut the block's connections to `port`."""
    is_over = threading.Event()

    def watch(port: int, before: Collection[int]) -> None:
        while not is_over.wait(_LOOK_SECONDS):
            if _has_lost_one(members):
                sockets.cut_new_clients(port, before)

    with FREE_SURVIVORS.guard():
        if port:
            arguments = port, sockets.open_files()
            threading.Thread(
                target=watch, name="meshctl-waiting", args=arguments, daemon=True
            ).start()
    try:
        yield
    finally:
        is_over.set()


def _follow_healing() -> None:
    """All the others wait for a replica that heals, and it would wait for a silent host."""
    from torchft.checkpointing.http_transport import HTTPTransport

    original = HTTPTransport.recv_checkpoint
    signature = inspect.signature(original)
    expect({"src_rank", "metadata"} <= signature.parameters.keys(), "recv_checkpoint has changed")

    @functools.wraps(original)
    def receive(*args: Any, **kwargs: Any) -> Any:
        source, port = getattr(_latest, "members", _Members()), None
        with FREE_SURVIVORS.guard():
            given = signature.bind(*args, **kwargs).arguments
            sender = source.ids[given["src_rank"] :][:1]  # empty if the quorum is unknown
            source = source._replace(ids=sender)
            port = urllib.parse.urlsplit(given["metadata"]).port
        with _hanging_up_if_lost(source, port):
            return original(*args, **kwargs)

    HTTPTransport.recv_checkpoint = receive


def _await_store(address: tuple[str, int], members: _Members) -> None:
    """Nothing ends torch's own tries to reach a store that has gone with its replica."""
    deadline = time.monotonic() + _STORE_SECONDS
    while not _has_lost_one(members) and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(address, _DIAL_SECONDS):
            return
        time.sleep(_LOOK_SECONDS)


@contextlib.contextmanager
def _connecting_gloo() -> Iterator[Callable[[Any], None]]:
    before, known_by = None, set[int]()
    with FREE_SURVIVORS.guard():
        before = sockets.open_files()
    yield lambda _: sockets.cut_gloo_group(known_by)
    if before is not None:
        with FREE_SURVIVORS.guard():
            known_by.update(sockets.of_new_gloo_group(before))


@contextlib.contextmanager
def _connecting_nccl() -> Iterator[Callable[[Any], None]]:
    """torch's watchdog must leave this group's errors alone, and reads that when it is made.

    In modes 1 and 3 it ends the process. In mode 2 it aborts without torchft's knowledge, which
    would commit the garbage. The script's other groups keep their mode.
    """
    usual = os.environ.get(_ERROR_HANDLING)
    os.environ[_ERROR_HANDLING] = "0"
    try:
        yield lambda group: group.abort()
    finally:
        if usual is None:
            del os.environ[_ERROR_HANDLING]
        else:
            os.environ[_ERROR_HANDLING] = usual


def _swallow_errors(ddp_class: Any) -> None:
    """After an error, 0.2's hook looks for a future that Manager has not made."""
    original = ddp_class._comm_hook
    expect(inspect.isfunction(original), "DistributedDataParallel has no _comm_hook")

    @functools.wraps(original)  # DDP checks a hook's signature
    def hook(state: Any, bucket: Any) -> Any:
        try:
            return original(state, bucket)
        except (AssertionError, AttributeError):
            if not state.errored():
                raise
        gradients = bucket.buffer()  # which are void, as the step will be discarded
        devices = [] if gradients.is_cpu else [gradients.device]
        done = sys.modules["torch"].futures.Future(devices=devices)
        done.set_result(gradients)
        return done

    ddp_class._comm_hook = staticmethod(hook)
