"""Asking the voters whether they can reach the hosts that are late with their heartbeat."""

import logging
import math
import time

from meshctl import future
from meshctl.errors import MeshError
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.supervisor.heartbeats import Heartbeats
from meshctl.supervisor.member import Member
from meshctl.supervisor.policy import evictions

log = logging.getLogger(__name__)


async def try_suspects(heartbeats: Heartbeats, names: list[str], host_timeout: float) -> None:
    """The outcome is each one's `unreached_at`."""
    members, voters = heartbeats.members, list(heartbeats.roster.voters.names)
    suspects = [members[name] for name in names if name in members]
    patience, began = evictions.PATIENCE * host_timeout, time.monotonic()
    request = protocol.Reach([suspect.host.address for suspect in suspects], patience)

    async def ask(voter: Member) -> list[bool] | None:
        with tolerate(log, f"ask {voter.host.name} whom it reaches", MeshError, level=logging.INFO):
            return await voter.host.call(request, 2 * patience)
        return None

    answers = await future.together(ask(members[name]) for name in voters if name not in names)
    for place, suspect in enumerate(suspects):
        reached = [answer[place] for answer in answers if answer]
        failed = evictions.is_unreachable(reached, len(voters))
        suspect.view.unreached_at = began if failed else -math.inf
