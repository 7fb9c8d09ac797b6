"""What a process was told when it was set up, and telling that to its successor."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from meshctl import wire
from meshctl.actors import messages
from meshctl.actors.line import Line, ask
from meshctl.actors.replies import placed
from meshctl.actors.slot import Slot
from meshctl.errors import MeshError
from meshctl.future import together
from meshctl.remote import torch_env
from meshctl.remote.host import Proc


@dataclass(eq=False)
class TorchGroup:
    slots: Sequence[Slot]
    env: dict[str, str]

    def requests(self, procs: Sequence[Proc], store_port: int) -> list[messages.JoinGroup]:
        per_host = Counter(proc.host.name for proc in procs)
        store_ip = procs[0].host.address.ip
        ranks = torch_env.rank_variables(list(per_host.values()), store_ip, store_port)
        for own, proc in zip(ranks, procs, strict=True):
            own["LOCAL_RANK"] = str(proc.local_rank)  # a slice keeps its own GPUs
        return [messages.JoinGroup(own | self.env) for own in ranks]


Step = wire.Request[None] | TorchGroup


class History:
    def __init__(self, slots: Sequence[Slot]) -> None:
        self._steps: dict[Slot, list[Step]] = {slot: [] for slot in slots}

    def add(self, slot: Slot, step: Step) -> None:
        self._steps[slot].append(step)

    def remove(self, slot: Slot, step: Step) -> None:
        self._steps[slot] = [kept for kept in self._steps[slot] if kept is not step]

    def has(self, slot: Slot, kind: type) -> bool:
        return any(isinstance(step, kind) for step in self._steps[slot])

    def bound_to(self, slot: Slot) -> list[Slot]:
        """It, and all that must start again with it: a torch group takes no newcomer."""
        bound, seen = [slot], set()
        for each in bound:
            for step in self._steps[each]:
                if isinstance(step, TorchGroup) and step not in seen:
                    seen.add(step)
                    bound += set(step.slots).difference(bound)
        return sorted(bound, key=lambda each: each.rank)

    async def replay(self, lines: Mapping[Slot, Line]) -> None:
        joins: dict[TorchGroup, asyncio.Task[dict[Slot, messages.JoinGroup]]] = {}
        arrived: dict[TorchGroup, asyncio.Event] = {}

        async def form(group: TorchGroup) -> dict[Slot, messages.JoinGroup]:
            await arrived[group].wait()  # a process holds one store in readiness at a time
            port = await ask(lines[group.slots[0]].send, messages.ListenForStore())
            procs = [lines[slot].proc for slot in group.slots]
            return dict(zip(group.slots, group.requests(procs, port), strict=True))

        async def request_for(slot: Slot, step: Step) -> wire.Request[None]:
            if not isinstance(step, TorchGroup):
                return step
            if step not in joins:
                arrived[step], joins[step] = asyncio.Event(), asyncio.create_task(form(step))
            if slot is step.slots[0]:
                arrived[step].set()
            return (await joins[step])[slot]

        async def tell(slot: Slot, line: Line) -> None:
            await line.settle()
            try:
                for step in list(self._steps[slot]):
                    await ask(line.send, await request_for(slot, step))
            except MeshError as error:
                raise placed(error, slot.rank, line.proc.host.name) from None

        await together(tell(slot, line) for slot, line in lines.items())
