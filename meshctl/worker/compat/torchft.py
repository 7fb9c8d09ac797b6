"""What meshctl changes in torchft, and the private parts of it that it uses.

Importing this imports neither torchft nor torch.
"""

import functools
import gc
import importlib.machinery
import importlib.util
import inspect
import logging
import os
import re
import socket
import sys
import urllib.parse
from typing import Any

from meshctl import variables
from meshctl.worker import own_address, proxies, steps, watcher
from meshctl.worker.compat.patch import Patch, Upstream, expect

TORCHFT = Upstream("torchft", oldest=(0, 2), below=(0, 3), nightly="2026.10.26")

COMMIT_LOG = Patch(
    TORCHFT,
    "commit log",
    loss="meshctl cannot tell which replicas hold the model, so it waits for each silent one",
    workaround="leave the logger torchft_commits enabled at INFO",
)
STEP_REPORTS = Patch(
    TORCHFT,
    "step reports",
    loss="meshctl may miss this worker's steps, and so its hangs",
    workaround="call meshctl.progress(step) after each step",
)
MANAGER_ADDRESS = Patch(
    TORCHFT,
    "manager address",
    loss="peers must find this Manager by its host name, and not by the checked address",
    workaround=f"give Manager the address in {variables.ADDRESS}",
)
HEALING_ADDRESS = Patch(
    TORCHFT,
    "healing address",
    loss="a healing replica must find this one by its host name, and not by the checked address",
    workaround="give Manager checkpoint_transport=meshctl.RDMATransport()",
)
GROUP_STORE_ADDRESS = Patch(
    TORCHFT,
    "group store address",
    loss="peers must find this replica's group by its host name, and not by the checked address",
)
HEALING_PROXY = Patch(
    TORCHFT,
    "healing proxy",
    loss="a replica may send its request for the state to your http_proxy",
    workaround="unset http_proxy in trainer.env",
)
FLIGHT_RECORDER_NOISE = Patch(
    TORCHFT,
    "flight recorder noise",
    loss="torchft may warn of NCCL's flight recorder at every change of quorum",
)
ABORT = Patch(TORCHFT, "abort communicator", loss="`meshctl inject abort` has no effect")
LIGHTHOUSE_WITHOUT_TORCH = Patch(
    TORCHFT,
    "lighthouse without torch",
    loss="each lighthouse takes seconds longer to start, and 200 MiB more",
)

_COMMIT_LOGGER = "torchft_commits"
_COMMIT_FIELDS = ("step", "quorum_id", "commit_result")
# A gRPC message's length, then a protobuf string as its first field, which Manager ends in a UUID.
_HEARTBEAT = re.compile(
    rb"\0\0\0..\n(?:[\0-\x7f]|[\x80-\xff].)([^\0-\x1f]*?[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})",
    re.DOTALL,
)


# In a worker


def patch_worker() -> None:
    """Report commits, and have torchft advertise the checked address. Call it once imported."""
    commits = _CommitReporter()
    with COMMIT_LOG.guard():
        commits.listen()
    with STEP_REPORTS.guard():
        _report_unlogged_commits(commits)
        _count_only_commits()
    with MANAGER_ADDRESS.guard():
        _set_manager_address(own_address())
    with HEALING_ADDRESS.guard():
        _set_healing_address(own_address())
    with GROUP_STORE_ADDRESS.guard():
        _set_group_store_address(own_address())
    if proxies.bypassing([], os.environ):
        with HEALING_PROXY.guard():
            _heal_without_proxy()
    with FLIGHT_RECORDER_NOISE.guard():
        _drop_flight_recorder_warning()


def _manager_class() -> Any:
    return sys.modules["torchft"].Manager


class _CommitReporter(logging.Handler):
    """Reports the record that Manager logs for each step that it commits or discards."""

    reported = 0

    def listen(self) -> None:
        logger = logging.getLogger(_COMMIT_LOGGER)
        if not logger.isEnabledFor(logging.INFO):
            logger.setLevel(logging.INFO)
            logger.propagate = False  # the script did not ask for an empty line at every step
        logger.addHandler(self)

    def emit(self, record: Any) -> None:
        with COMMIT_LOG.guard():
            for field in _COMMIT_FIELDS:
                expect(hasattr(record, field), f"its commit record has no {field}")
            # The record has the count of steps from before this one.
            finished = int(record.step) + 1 if record.commit_result else None
            steps.report(finished, int(record.quorum_id))
            self.reported += 1


def _report_unlogged_commits(commits: _CommitReporter) -> None:
    """Notice a commit that left no usable record, and report its step without a quorum id.

    Only a call can show this: torchft may log elsewhere, or the script may have disabled logging.
    """
    manager_class = _manager_class()
    original = manager_class.should_commit
    expect(inspect.isfunction(original), "Manager.should_commit is not a method")

    @functools.wraps(original)
    def should_commit(manager: Any, *args: Any, **kwargs: Any) -> Any:
        reported_before = commits.reported
        committed = original(manager, *args, **kwargs)
        if commits.reported == reported_before:
            COMMIT_LOG.warn(f"should_commit logged nothing to {_COMMIT_LOGGER}")
            with STEP_REPORTS.guard():
                steps.report(int(manager.current_step()) if committed else None, is_commit=True)
        return committed

    manager_class.should_commit = should_commit


def _count_only_commits() -> None:
    """Under a Manager an optimizer's step may be void, or one of many between two commits."""
    manager_class = _manager_class()
    original = manager_class.__init__

    @functools.wraps(original)
    def construct(*args: Any, **kwargs: Any) -> None:
        steps.may_infer = False
        watcher.start()
        original(*args, **kwargs)

    manager_class.__init__ = construct


def _set_manager_address(address: str) -> None:
    """Manager advertises gethostname() by default, which peers may resolve wrongly, or not at all.

    Only the default changes, so a script that passes `hostname` keeps its own.
    """
    constructor = inspect.unwrap(_manager_class().__init__)
    parameters = inspect.signature(constructor).parameters
    expect("hostname" in parameters, "Manager takes no hostname")
    hostname = parameters["hostname"]
    expect(isinstance(hostname.default, str), "Manager's default hostname is not a string")
    if hostname.kind is hostname.KEYWORD_ONLY:
        constructor.__kwdefaults__["hostname"] = address
    else:
        optional = [name for name, p in parameters.items() if p.default is not p.empty]
        defaults = list(constructor.__defaults__)
        defaults[optional.index("hostname")] = address
        constructor.__defaults__ = tuple(defaults)


def _set_healing_address(address: str) -> None:
    """HTTPTransport puts gethostname() in its URL, and has no argument to change that."""
    from torchft.checkpointing.http_transport import HTTPTransport

    original = HTTPTransport.address
    expect(inspect.isfunction(original), "HTTPTransport.address is not a method")

    @functools.wraps(original)
    def checked_url(*args: Any, **kwargs: Any) -> Any:
        url = original(*args, **kwargs)
        with HEALING_ADDRESS.guard():
            url = url.replace(f"//{socket.gethostname()}:", f"//{address}:", 1)
            expect(f"//{address}:" in url, "HTTPTransport's URL does not hold the host name")
        return url

    HTTPTransport.address = checked_url


def _set_group_store_address(address: str) -> None:
    """After 0.2, each process group serves a store of its own, under gethostname()."""
    group_class: Any = getattr(sys.modules.get("torchft.process_group"), "ProcessGroup", None)
    if group_class is None or "get_reconfigure_handle" not in vars(group_class):
        return
    original = group_class.get_reconfigure_handle

    @functools.wraps(original)
    def checked_handle(group: Any) -> Any:
        with GROUP_STORE_ADDRESS.guard():
            if group._rendezvous_store is None:  # whose server dials itself by the name it is given
                group._rendezvous_store = sys.modules["torch.distributed"].TCPStore(
                    address.strip("[]"), 0, is_master=True, wait_for_workers=False
                )
        handle = original(group)
        with GROUP_STORE_ADDRESS.guard():
            handle = handle.replace(f'"{socket.gethostname()}:', f'"{address}:', 1)
            expect(f'"{address}:' in handle, "a group's handle does not hold the host name")
        return handle

    group_class.get_reconfigure_handle = checked_handle


def _heal_without_proxy() -> None:
    """The peer's host may have joined the run after this worker got its no_proxy."""
    from torchft.checkpointing.http_transport import HTTPTransport

    original = HTTPTransport.recv_checkpoint
    signature = inspect.signature(original)
    expect("metadata" in signature.parameters, "recv_checkpoint takes no metadata")

    @functools.wraps(original)
    def receive(*args: Any, **kwargs: Any) -> Any:
        with HEALING_PROXY.guard():
            url = signature.bind(*args, **kwargs).arguments["metadata"]
            host = urllib.parse.urlsplit(url).netloc.rpartition(":")[0]
            os.environ.update(proxies.bypassing([host], os.environ))
        return original(*args, **kwargs)

    HTTPTransport.recv_checkpoint = receive


def _drop_flight_recorder_warning() -> None:
    """Where torch has no NCCL, Manager warns at each new quorum that it cannot reset its record."""
    module = "torchft.manager"  # which its logger is named for
    expect(_manager_class().__module__ == module, f"Manager has left {module}")
    logging.getLogger(module).addFilter(
        lambda record: "Unable to reset NCCL flight recorder" not in str(record.msg)
    )


def abort_communicators() -> bool:
    """Abort the process group of every Manager, which voids a step. False if there is none."""
    managers = []
    with ABORT.guard():
        manager_class = _manager_class()
        # Not isinstance, which reads __class__ and so wakes lazy and deprecated objects.
        managers = [found for found in gc.get_objects() if issubclass(type(found), manager_class)]
        for manager in managers:
            manager._pg.abort()
    return bool(managers)


# In the agent


def replica_id_in(data: bytes) -> str | None:
    """The id in a manager's heartbeat to the lighthouse, if `data` holds one.

    Reading it off the wire works for any command, and not only for a script under our shim.
    """
    found = _HEARTBEAT.search(data)
    return found[1].decode(errors="replace") if found else None


# In the lighthouse


def load_coordination() -> Any:
    """A module with torchft's lighthouse and manager classes. Raises ImportError if there is none.

    torchft's Rust module alone takes 13 MiB and 0.1 s. The public `torchft.coordination` imports
    torch, which takes 226 MiB and seconds.
    """
    package = importlib.util.find_spec("torchft")
    if package is None:
        raise ImportError(
            f"torchft is not installed for {sys.executable}; install the `train` extra"
        )
    with LIGHTHOUSE_WITHOUT_TORCH.guard():
        folders = package.submodule_search_locations
        spec: Any = importlib.machinery.PathFinder.find_spec("torchft._torchft", folders)
        expect(spec, "it has no module _torchft")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        expect(hasattr(module, "LighthouseServer"), "_torchft has no LighthouseServer")
        return module
    return importlib.import_module("torchft.coordination")
