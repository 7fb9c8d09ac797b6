"""Taking a user's request for an update."""

from meshctl.remote.updates import Update
from meshctl.supervisor.context import Context


async def request(context: Context, update: Update) -> int:
    raise NotImplementedError
