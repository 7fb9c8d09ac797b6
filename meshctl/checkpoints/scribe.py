"""Writes parts as torch.distributed.checkpoint files, for a vault, whose line is its stdin.

It is a process of the user's interpreter, as a vault has no torch, and workers may be dead.
"""

import contextlib
import io
import pickle
import signal
import socket
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.planner import WriteItem

from meshctl import system
from meshctl.checkpoints import folder
from meshctl.checkpoints.line import VaultLine
from meshctl.checkpoints.parts import MappedPart, tensor_of


class _PartPlanner(DefaultSavePlanner):
    def __init__(self, part: MappedPart) -> None:
        super().__init__()
        self._memory, self._objects = part.memory, part.objects()
        self.plan, self._offsets = part.contents()

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        if write_item.tensor_data:
            return tensor_of(write_item, self._memory, self._offsets[write_item.index])
        return io.BytesIO(self._objects[write_item.index.fqn])


def write(fd: int, draft: Path, rank: int, marks: list[int]) -> None:
    """Besides its data, it leaves a receipt for `finish`."""
    part, writer = MappedPart(fd, marks), FileSystemWriter(draft, per_thread_copy_ahead=0)
    planner = _PartPlanner(part)
    draft.mkdir(parents=True, exist_ok=True)
    results = writer.write_data(planner.plan, planner).wait()
    receipt = results, folder.checksums_of_rank(draft, rank), None if rank else part.metadata()
    _receipt(draft, rank).write_bytes(pickle.dumps(receipt))


def finish(draft: Path, step: int, ranks: int, keep: int, save: str) -> None:
    files = [_receipt(draft, rank) for rank in range(ranks)]
    if missing := [rank for rank, file in enumerate(files) if not file.exists()]:
        raise OSError(f"rank {missing[0]}'s files are not there; all hosts must share the folder")
    results, checksums, metadata = zip(*(pickle.loads(f.read_bytes()) for f in files), strict=True)
    FileSystemWriter(draft).finish(metadata[0], list(results))
    for file in files:
        file.unlink()
    sums = {name: crc for of_a_rank in checksums for name, crc in of_a_rank.items()}
    folder.publish(draft, step, sums, keep, save)


def _receipt(draft: Path, rank: int) -> Path:
    return draft / f"receipt{rank}"


def _answer(request: dict[str, Any], fds: list[int]) -> dict[str, object]:
    work: Any = {"write": write, "finish": finish}[request.pop("ask")]
    try:
        request["draft"] = Path(request["draft"])
        return {"answer": work(*fds, **request)}
    except Exception as error:
        # torch hides an OSError, such as a full disk's, behind an error of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        return {"error": str(cause) or type(cause).__name__}


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the last files are written after SIGTERM
    system.ignore_user_signals()
    torch.set_num_threads(1)
    vault = VaultLine(socket.socket(fileno=0))
    with contextlib.suppress(ConnectionError):
        while True:
            vault.send(_answer(*vault.receive()))


if __name__ == "__main__":
    main()
