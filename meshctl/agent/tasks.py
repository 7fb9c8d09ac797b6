"""Background tasks whose errors end nothing else."""

import asyncio
import logging
from collections.abc import Awaitable

log = logging.getLogger(__name__)

_running: set[asyncio.Future[None]] = set()  # the loop holds its tasks only weakly


def in_background(doing: str, work: Awaitable[object]) -> asyncio.Future[None]:
    """If `work` raises, "could not `doing`" is logged with the traceback."""

    async def guarded() -> None:
        try:
            await work
        except Exception:
            log.exception("could not %s", doing)

    task = asyncio.ensure_future(guarded())
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task
