"""Where this rank stands in each process group, from torch's flight recorder."""

import contextlib
import pickle
import sys
import time
from collections.abc import Iterator
from typing import Any

from meshctl.worker.compat.patch import TORCH, Patch

FLIGHT_RECORDER = Patch(
    TORCH, "flight recorder", loss="`meshctl why` goes by the ranks' stacks alone"
)

_RECORDERS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}  # a build may lack either
# Their three flags ask for: the entries, the entries' stacks, and only the unfinished entries.
_EARLIER_CALLS = 3  # of each group, besides the one that is waited for
_MAX_GROUPS = 64
_MAX_UNKNOWN_GROUPS = 2  # whose members we do not know; the last used are kept
_MAX_TENSORS = 4  # whose shapes are shown for one call
_MAX_CALLER_FRAMES = 40
# All ranks give these the same tensors. A gather's or an all_to_all's may differ.
_SYMMETRIC = ("all_reduce", "allreduce", "broadcast")

Entry = dict[str, Any]


def _recorders() -> dict[str, Any]:
    c10d = sys.modules.get("torch._C._distributed_c10d")
    return {kind: getattr(c10d, name) for kind, name in _RECORDERS.items() if hasattr(c10d, name)}


def counters() -> object:
    """Something that changes whenever a collective is entered or finished. It is cheap."""
    if recorders := _recorders():
        with FLIGHT_RECORDER.guard():
            return [*(dump(False, False, False) for dump in recorders.values()), *_gloo_counts()]
    return None


def _gloo_counts() -> Iterator[int]:
    """These count sends and receives too, which gloo does not record."""
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    for group, (backend, _) in list(c10d._world.pg_map.items())[:_MAX_GROUPS]:
        if "nccl" not in backend:
            with contextlib.suppress(RuntimeError):  # a backend that keeps no count
                yield group._get_sequence_number_for_group()


def standing() -> dict[str, object]:
    """The fields of a `diagnosis.records.Sight`. It holds the GIL for some 30 ms."""
    if recorders := _recorders():
        with FLIGHT_RECORDER.guard():
            return _standing(recorders)
    return {}


def _standing(recorders: dict[str, Any]) -> dict[str, object]:
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    known = {group: c10d._world.pg_group_ranks[group] for group in list(c10d._world.pg_map)}
    groups: list[dict[str, object]] = []
    for kind, dump in recorders.items():
        entries = _by_group(pickle.loads(dump(True, True, False)).get("entries", ()))
        for group, ranks in list(known.items())[:_MAX_GROUPS]:
            own = entries.pop(group.group_name, [])
            title = group.group_name if group.group_desc == "undefined" else group.group_desc
            groups.append(
                {
                    "key": f"{kind} {group.group_name} {next(iter(ranks), 0)}",
                    "name": "" if title == "default_pg" else title,
                    "size": len(ranks),
                    "is_on_gpu": kind == "nccl",
                    **_position(own),
                }
            )
        # torchft's groups, which span replicas, and sends and receives: we know of no members.
        unknown = list(entries.items())[-_MAX_UNKNOWN_GROUPS:]
        groups += [{"key": name, **_position(own)} for name, own in unknown]
    place = (c10d.get_rank(), c10d.get_world_size()) if c10d.is_initialized() else None
    return {"groups": groups, "place": place}


def _by_group(entries: list[Entry]) -> dict[str, list[Entry]]:
    """The group that was used last comes last. A name may have passed from an older group."""
    found: dict[str, list[Entry]] = {}
    for entry in entries:
        name = "point to point" if entry["is_p2p"] else entry["process_group"][0]
        own = found.pop(name, [])
        is_same = entry["is_p2p"] or (own and own[-1]["pg_id"] == entry["pg_id"])
        found[name] = own if is_same else []
        found[name].append(entry)
    return found


def _position(entries: list[Entry]) -> dict[str, object]:
    """The parts of a coalesced collective share its number, and only one is seen to finish."""
    finished = {_identity(e) for e in entries if e["retired"] or e["state"] == "completed"}
    calls = list({_identity(entry): entry for entry in entries}.values())
    first = next((i for i, call in enumerate(calls) if _identity(call) not in finished), None)
    position: dict[str, object] = {
        "entered": _number(calls[-1]) if calls else 0,
        "finished": [_call(entry) for entry in calls[:first][-_EARLIER_CALLS:]],
    }
    if first is not None:
        entry = calls[first]
        frames = entry.get("frames", ())[:_MAX_CALLER_FRAMES]
        position |= {
            "pending": _call(entry),
            "waited": max(0, time.time() - entry["time_created_ns"] / 1e9),
            "caller": [(frame["filename"], frame["line"], frame["name"]) for frame in frames],
        }
    return position


def _number(entry: Entry) -> int:
    return int(entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"])


def _identity(entry: Entry) -> tuple[int, int]:
    return entry["pg_id"], _number(entry)


def _call(entry: Entry) -> tuple[str, int, str]:
    name = entry["profiling_name"].partition(":")[2]
    tensors = list(zip(entry["input_dtypes"], entry["input_sizes"], strict=False))[:_MAX_TENSORS]
    shape = ", ".join(f"{dtype.lower()}{list(sizes)}" for dtype, sizes in tensors)
    return name, _number(entry), shape if name in _SYMMETRIC else ""
