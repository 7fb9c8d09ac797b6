"""Reading stacks: which frame tells the most, and which ranks have the same."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence

from meshctl.diagnosis.records import Frame, Rank, Sight, Stack
from meshctl.diagnosis.results import StackGroup

MAX_GROUPS = 24

_LIBRARY = re.compile(
    r"/lib(64)?/python3[.\d]*t?/|/(site|dist)-packages/|/meshctl/worker/|^<frozen"
)
_OURS = re.compile(
    r"/meshctl/worker/|/torch/_compile\.py|/torch/_dynamo/eval_frame\.py|runpy(>|\.py)"
)
_LOCKS = re.compile(r"/threading\.py|/concurrent/futures/|/torch/(futures|cuda|accelerator)/")
_PEERS = re.compile(r"/torch/distributed/|/torchft/")
_CHILDREN = re.compile(r"/torch/utils/data/dataloader\.py|/stateful_dataloader/")
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_RAISED_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_FILES = 4096  # whose kind is remembered


def from_dump(text: str) -> Stack:
    """From what faulthandler writes, which escapes all but ASCII."""
    plain = text.encode("ascii", "replace").decode("unicode_escape", "replace")
    return _frames(_DUMPED_FRAME.findall(plain.encode(errors="backslashreplace").decode()))


def from_traceback(text: str) -> Stack:
    return _frames(_RAISED_FRAME.findall(text))[::-1]


def _frames(found: Iterable[tuple[str, str, str]]) -> Stack:
    return tuple(Frame(file, int(line), function) for file, line, function in found)


@functools.lru_cache(_FILES)
def _is(kind: re.Pattern[str], file: str) -> bool:
    return kind.search(file) is not None


def waits_for_peers(stack: Stack) -> bool:
    """Whether the frames show a wait for other ranks.

    This also finds those that the flight recorder misses: a rendezvous, a quorum, gloo's recv.
    """
    for frame in stack:
        if frame.file.endswith("/meshctl/worker/faults.py"):
            return False
        if frame.function == "wait" and frame.file.endswith("/meshctl/worker/compat/waits.py"):
            return True
        if not (_is(_LOCKS, frame.file) or _is(_OURS, frame.file)):  # their caller decides
            return _is(_PEERS, frame.file)
    return False


def may_communicate(thread: Stack) -> bool:
    """False for a library's helper, such as a progress bar's, which enters no collective."""
    return any(_is(_PEERS, frame.file) or not _is(_LIBRARY, frame.file) for frame in thread)


def waits_for_a_loader(stack: Stack) -> bool:
    for frame in stack:
        if _is(_CHILDREN, frame.file) or not _is(_LIBRARY, frame.file):
            return _is(_CHILDREN, frame.file)
    return False


def at_work_for_a_loader(stack: Stack) -> Stack:
    """A loader process's own frames, without those from before its fork. Empty if it is idle."""
    functions = [frame.function for frame in stack]
    own = stack[: functions.index("_worker_loop") + 1] if "_worker_loop" in functions else ()
    is_idle = len(own) > 1 and own[-2].file.endswith("/multiprocessing/queues.py")
    return () if is_idle else own


def entry_into_torch(stack: Stack) -> str:
    """The function of torch.distributed or torchft that the script has called."""
    inner = itertools.takewhile(lambda frame: _is(_LIBRARY, frame.file), stack)
    names = [frame.function for frame in inner if _is(_PEERS, frame.file)]
    return next((name for name in reversed(names) if not name.startswith(("_", "wrap"))), "")


def where(stack: Stack) -> str:
    """The user's innermost frame, or else the innermost."""
    users = next((frame for frame in stack if not _is(_LIBRARY, frame.file)), None)
    frame = users or next((frame for frame in stack if not _is(_OURS, frame.file)), None)
    return f"{frame.function} ({frame.file.rpartition('/')[2]}:{frame.line})" if frame else ""


def place_of(rank: Rank) -> str:
    return where(rank.sight.child + rank.sight.stack) if rank.sight else ""


def is_users(line: str) -> bool:
    """Whether a line of a StackGroup's stack is a frame of the user's own code."""
    return line.endswith(")") and not _is(_LIBRARY, line.partition(" (")[2])


def grouped(ranks: Sequence[Rank], first: Sequence[Rank] = ()) -> list[StackGroup]:
    """The stacks of `first` lead, and the commonest follow."""
    groups: dict[object, list[Rank]] = {}
    for rank in ranks:
        sight = rank.sight or Sight()
        groups.setdefault((sight.child, sight.stack, sight.threads, rank.has_left), []).append(rank)
    leading = {(rank.replica, rank.rank) for rank in first}

    def order(members: list[Rank]) -> tuple[bool, int]:
        return not any((r.replica, r.rank) in leading for r in members), -len(members)

    ordered = sorted(groups.values(), key=order)
    found = [_group(members, _in_words(members[0])) for members in ordered[:MAX_GROUPS]]
    if rest := ordered[MAX_GROUPS:]:
        found.append(_group([r for each in rest for r in each], f"in {len(rest)} other places"))
    return found


def _group(members: list[Rank], stack: str) -> StackGroup:
    return StackGroup([rank.rank for rank in members], [rank.replica for rank in members], stack)


def _in_words(rank: Rank) -> str:
    if not (rank.sight and rank.sight.stack):
        return "has exited" if rank.has_left else "no stack could be taken"
    child = [*lines(rank.sight.child), "in a loader's process, for:"] if rank.sight.child else []
    threads = (f"another thread: {where(thread)}" for thread in rank.sight.threads)
    return "\n".join([*child, *lines(rank.sight.stack), *threads])


def lines(stack: Stack) -> list[str]:
    return [f"{f.function} ({f.file}:{f.line})" for f in stack if not _is(_OURS, f.file)]
