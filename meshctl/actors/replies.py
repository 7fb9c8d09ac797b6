"""Gathering the replies to one call, and finding the earliest cause among its errors."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from meshctl.actors import messages
from meshctl.actors.slot import Slot
from meshctl.errors import ActorError, MeshError, SupervisionError
from meshctl.future import Future

R = TypeVar("R")

# A death makes the other ranks of a collective raise, and their errors may reach us first.
_GRACE_SECONDS = 0.05


class Callee(NamedTuple):
    slot: Slot
    rank: int  # in the mesh that spawned the actor


class Replies(Future[R]):
    """The future of one call's replies. `shape` makes its result from the values by rank.

    They are unpickled in the thread that takes them, and not on the background loop: unpickling
    may be slow, or may itself call an actor.
    """

    def __init__(
        self,
        members: Sequence[Callee],
        shape: Callable[[dict[int, Any]], R],
        *,
        skips_dead: bool = False,
    ) -> None:
        super().__init__(concurrent.futures.Future())
        self._work.set_running_or_notify_cancel()
        self._members, self._shape, self._skips_dead = members, shape, skips_dead
        self._awaited = len(members)
        self._pickles: dict[int, tuple[str, bytes | None]] = {}  # by rank, with the host
        self._error: MeshError | None = None
        self._death: MeshError | None = None
        self._result: list[R] = []
        self._taking = threading.RLock()

    def hear(self, member: Callee, outcome: bytes | MeshError | None) -> None:
        """On the background loop, once for each member."""
        if self._work.done():
            return
        self._awaited -= 1
        host = member.slot.proc.host.name
        if not isinstance(outcome, MeshError):
            self._pickles[member.rank] = host, outcome
        elif isinstance(outcome, SupervisionError):
            self._death = self._death or placed(SupervisionError(str(outcome)), member.rank, host)
        elif not self._error:
            self._error = placed(outcome, member.rank, host)
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._end_grace)
        if not self._awaited or (self._death and not self._skips_dead):
            self._finish()

    def _end_grace(self) -> None:
        if self._work.done():
            return
        if any(member.slot.is_dying for member in self._members):
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._end_grace)
        else:
            self._finish()

    def _finish(self) -> None:
        is_survived = self._skips_dead and (self._pickles or self._error)
        error = self._death if self._death and not is_survived else self._error
        if error:
            self._pickles.clear()
            self._work.set_exception(error)
        else:
            self._work.set_result(None)  # type: ignore[arg-type]

    def get(self, timeout: float | None = None) -> R:
        super().get(timeout)
        with self._taking:
            if not self._result:
                values = {rank: _load(rank, *self._pickles[rank]) for rank in sorted(self._pickles)}
                self._result.append(self._shape(values))
                self._pickles.clear()
            return self._result[0]

    def __await__(self) -> Generator[Any, None, R]:
        yield from super().__await__()
        return self.get()


def _load(rank: int, host: str, data: bytes | None) -> Any:
    try:
        return messages.loads(data, f"the reply of rank {rank}") if data else None
    except ActorError as error:
        placed(error, rank, host)
        raise


def placed(error: MeshError, rank: int, host: str) -> MeshError:
    if isinstance(error, ActorError | SupervisionError):
        error.rank, error.host = rank, host
    return error
