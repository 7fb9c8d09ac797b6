"""From a host's Xids and readings, as they come, to alarms. It does no I/O and reads no clock."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from meshctl import text
from meshctl.health import gpu_rules, xids
from meshctl.health.alarms import Alarm, Response
from meshctl.health.gpu_readings import GpuReading, Xid
from meshctl.health.gpu_rules import Fault

SETTLE_SECONDS = 0.5  # for the other Xids of one error, which come in no fixed order
_BURST_SECONDS = 1  # one faulty kernel raises its Xid many times
_RECURRENCES = 3
_WINDOW_SECONDS = 600
_THROTTLED_SECONDS = 360  # within the window, as gpud has it
_LONGEST_GAP_SECONDS = 30  # of the time between two readings, no more is taken as known
_RECOVERING_READINGS = 3  # within the window


class GpuWatch:
    """GPUs go by NVML's index, which is all that a lost one has."""

    def __init__(self) -> None:
        self.contained: set[str] = set()  # UUIDs
        self._uncontained: set[str] = set()
        self._said: set[tuple[int, str | int, Response]] = set()
        self._last_xid: dict[tuple[int, int], float] = {}
        self._script_faults: dict[int, Counter[int]] = defaultdict(Counter)  # by Xid, then GPU
        # By GPU and number: Xids of no agreed meaning, which the GPU's next reading decides.
        self._disputed: dict[tuple[int, int], Xid] = {}
        # By GPU and code: fatal faults that are held back, as they may prove contained or pass.
        self._doubted_since: dict[tuple[int, str], float] = {}
        self._previous: dict[int, tuple[float, GpuReading]] = {}
        self._most_links: dict[int, int] = {}
        self._throttled: dict[int, deque[tuple[float, float]]] = defaultdict(deque)  # end, length
        self._recovered_at: dict[int, deque[float]] = defaultdict(
            lambda: deque(maxlen=_RECOVERING_READINGS)
        )

    @property
    def is_in_doubt(self) -> bool:
        """If so, another reading is due in SETTLE_SECONDS."""
        return bool(self._disputed or self._doubted_since)

    def throttled(self) -> set[int]:
        return {
            index
            for index, spells in self._throttled.items()
            if sum(length for _, length in spells) >= _THROTTLED_SECONDS
        }

    def on_xid(self, xid: Xid, now: float) -> list[Alarm]:
        gpu, key = xid.gpu, (xid.gpu.index, xid.number)
        is_repeat = key in self._last_xid and now - self._last_xid[key] < _BURST_SECONDS
        self._last_xid[key] = now
        if gpu.uuid and xid.number in xids.UNCONTAINED:
            self._uncontained.add(gpu.uuid)
            self.contained.discard(gpu.uuid)
        elif gpu.uuid and xid.number == xids.CONTAINED and gpu.uuid not in self._uncontained:
            self.contained.add(gpu.uuid)
        response = xids.response_to(xid.number)
        if response is None:
            self._disputed[key] = xid
            return []
        alarm = _alarm_of(xid, response)
        if response in ("leave", "warn"):
            return list(self._once(gpu, alarm))
        # Each of these ends a worker, so each has a failure to explain.
        return [] if is_repeat else [alarm, *self._recurrence(xid, response)]

    def on_readings(self, gpus: Sequence[GpuReading], now: float) -> list[Alarm]:
        alarms: list[Alarm] = []
        doubted, self._doubted_since = self._doubted_since, {}
        for gpu in {gpu.index: gpu for gpu in gpus}.values():  # MIG instances share their GPU's
            gpu = replace(gpu, contained=gpu.uuid in self.contained)
            settled = []
            for fault in (*gpu_rules.faults(gpu), *self._link_faults(gpu, now)):
                response: Response = "leave" if fault.is_fatal else "warn"
                is_new = (gpu.index, fault.code, response) not in self._said
                since = doubted.get((gpu.index, fault.code), now)
                may_pass = fault.is_fatal and (fault.follows_containment or fault.code == "nvlink")
                if is_new and may_pass and now - since < SETTLE_SECONDS:
                    self._doubted_since[gpu.index, fault.code] = since
                    continue
                settled.append(fault)
                alarms += self._once(gpu, Alarm(fault.code, response, fault.message, gpu.pci))
            if not any(index == gpu.index for index, _ in self._doubted_since):
                alarms += self._settle_disputes(gpu.index, settled)
            alarms += self._throttling(gpu, now)
            self._previous[gpu.index] = (now, gpu)
        return alarms

    def on_silence(self) -> list[Alarm]:
        """No reading has come, so the disputed Xids can only be passed on."""
        indices = {index for index, _ in self._disputed}
        return [alarm for index in indices for alarm in self._settle_disputes(index, [])]

    def _once(self, gpu: GpuReading, alarm: Alarm) -> Iterator[Alarm]:
        key = (gpu.index, alarm.xid or alarm.code, alarm.response)
        if key not in self._said:
            self._said.add(key)
            yield alarm

    def _recurrence(self, xid: Xid, response: Response) -> Iterator[Alarm]:
        """Only a warning: a bug that one rank meets lands on the same GPU every time too."""
        if response != "script" or xid.number == xids.CLEANUP:
            return
        counts = self._script_faults[xid.number]
        counts[xid.gpu.index] += 1
        is_on_one_gpu = len(counts) == 1
        if is_on_one_gpu and counts[xid.gpu.index] == _RECURRENCES:
            message = (
                f"{xid.gpu.name} has had Xid {xid.number} {_RECURRENCES} times, and no other GPU "
                "of this host has: suspect the GPU if the same rank runs well on another host"
            )
            yield Alarm("xid", "warn", message, xid.gpu.pci, xid.number)

    def _settle_disputes(self, index: int, faults: Sequence[Fault]) -> Iterator[Alarm]:
        is_fatal = any(fault.is_fatal for fault in faults)
        for key in [key for key in self._disputed if key[0] == index]:
            xid = self._disputed.pop(key)
            yield from self._once(xid.gpu, _alarm_of(xid, "leave" if is_fatal else "warn"))

    def _link_faults(self, gpu: GpuReading, now: float) -> Iterator[Fault]:
        if gpu.nvlinks_up is None or gpu.lost:
            return
        most = self._most_links[gpu.index] = max(gpu.nvlinks_up, self._most_links.get(gpu.index, 0))
        if gpu.nvlinks_up < most and gpu.nvlinks_down:  # not if a link has only not answered
            yield Fault("nvlink", f"{gpu.name} has lost {most - gpu.nvlinks_up} of {most} NVLinks")
            return
        _, before = self._previous.get(gpu.index, (now, gpu))
        recovered_at = self._recovered_at[gpu.index]
        has_recovered = _has_grown(before.nvlink_recoveries, gpu.nvlink_recoveries)
        if has_recovered:
            recovered_at.append(now)
        if len(recovered_at) == _RECOVERING_READINGS and now - recovered_at[0] < _WINDOW_SECONDS:
            yield Fault("nvlink", f"{gpu.name} has NVLinks that keep failing and recovering")
        elif has_recovered or _has_grown(before.nvlink_replays, gpu.nvlink_replays):
            yield Fault("nvlink", f"{gpu.name} has had to resend over NVLink", is_fatal=False)

    def _throttling(self, gpu: GpuReading, now: float) -> Iterator[Alarm]:
        spells = self._throttled[gpu.index]
        then, _ = self._previous.get(gpu.index, (now, gpu))
        if gpu_rules.is_throttled(gpu):
            spells.append((now, min(now - then, _LONGEST_GAP_SECONDS)))
        while spells and now - spells[0][0] >= _WINDOW_SECONDS:
            spells.popleft()
        if gpu.index in self.throttled():
            message = (
                f"{gpu.name} has been slowed by heat or the power brake for "
                f"{text.duration(_THROTTLED_SECONDS)} of the last {text.duration(_WINDOW_SECONDS)}"
            )
            yield from self._once(gpu, Alarm("gpu-throttled", "warn", message, gpu.pci))


def _alarm_of(xid: Xid, response: Response) -> Alarm:
    message = f"{xid.gpu.name} reported {xids.describe(xid.number)}"
    return Alarm("xid", response, message, xid.gpu.pci, xid.number)


def _has_grown(before: int | None, now: int | None) -> bool:
    return before is not None and now is not None and now > before
