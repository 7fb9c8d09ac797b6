"""Reading a job's GPUs through NVML. Any call may block for ever, so this runs in a fork."""

import asyncio
import ctypes
import logging
import os
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec.structs import replace

from meshctl import future, process_log, wire
from meshctl.health.gpu_readings import AwaitXid, GpuReading, Holder, HostGpus, ReadGpus, Xid
from meshctl.rdma.host import gpus

log = logging.getLogger(__name__)
T = TypeVar("T")

_RECOVERY_ACTION = 230  # a field that bindings before driver 570 have no name for
_WHOLE_GPU = 0xFFFFFFFF  # in place of a MIG instance's id
_EVENT_WAIT_MS = 5000
_EVENT_RETRY_SECONDS = 1


@dataclass(frozen=True)
class _Device:
    known: GpuReading  # what never changes
    handle: Any = None
    mig_handle: Any = None
    instance: int | None = None


class _Calls:
    """Calls on one GPU. Any of them may be the one to say that it is lost or needs a reset."""

    def __init__(self, nvml: Any, name: str) -> None:
        self._nvml, self._name = nvml, name
        self._errors: set[int] = set()

    def __call__(self, function: Callable[..., T], *arguments: object) -> T | None:
        try:
            return function(*arguments)
        except self._nvml.NVMLError as error:
            log.debug("%s of %s: %s", function.__name__, self._name, error)
            self._errors.add(error.value)
            return None

    def gave(self, *errors: int) -> bool:
        return not self._errors.isdisjoint(errors)

    def noted_in(self, reading: GpuReading) -> GpuReading:
        lost = self.gave(self._nvml.NVML_ERROR_GPU_IS_LOST)
        reset = self.gave(self._nvml.NVML_ERROR_RESET_REQUIRED)
        return replace(
            reading, lost=reading.lost or lost, reset_required=reading.reset_required or reset
        )


class Session:
    def __init__(self) -> None:
        import pynvml

        self._nvml: Any = pynvml
        self._devices: list[_Device] = []
        self._events: Any = None
        self._host = HostGpus("working")

    def open(self, *, subscribe: bool) -> None:
        try:
            self._nvml.nvmlInit()
            count = self._nvml.nvmlDeviceGetCount()
        except self._nvml.NVMLError as error:
            self._host = self._without_nvml(error)
            return
        visible = [device for index in range(count) if (device := self._identify(index))]
        self._choose(visible, gpus.granted())
        if subscribe:
            self._subscribe()

    def read(self) -> HostGpus:
        return replace(self._host, gpus=tuple(map(self._read, self._devices)))

    def next_xid(self) -> Xid:
        nvml = self._nvml
        while True:
            try:
                event = nvml.nvmlEventSetWait(self._events, _EVENT_WAIT_MS)
            except nvml.NVMLError as error:
                if error.value != nvml.NVML_ERROR_TIMEOUT:  # a lost GPU shows in the next reading
                    log.warning("could not wait for Xids: %s", error)
                    time.sleep(_EVENT_RETRY_SECONDS)
                continue
            for device in self._devices:
                is_whole = device.instance is None or event.gpuInstanceId == _WHOLE_GPU
                hits_us = is_whole or event.gpuInstanceId == device.instance
                if hits_us and _address(device.handle) == _address(event.device):
                    return Xid(event.eventData, device.known)

    @property
    def is_subscribed(self) -> bool:
        return self._events is not None

    def _without_nvml(self, error: Any) -> HostGpus:
        nvml, is_loaded = self._nvml, gpus.DRIVER.exists()
        if error.value == nvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            if is_loaded:  # as in a container that was given CUDA's library alone
                return HostGpus("unusable", "libnvidia-ml.so.1 is missing")
            return HostGpus("absent", "there is no NVIDIA driver")
        if error.value == nvml.NVML_ERROR_DRIVER_NOT_LOADED and not (is_loaded or gpus.on_pci()):
            return HostGpus("absent", "there is no NVIDIA driver")
        is_refusal = error.value in (nvml.NVML_ERROR_NO_PERMISSION, nvml.NVML_ERROR_NOT_SUPPORTED)
        return HostGpus("unusable" if is_refusal else "broken", f"NVML does not start: {error}")

    def _identify(self, index: int) -> _Device | None:
        """None for a GPU that is closed to us, which CUDA does not count either."""
        nvml, ask = self._nvml, _Calls(self._nvml, f"GPU {index}")
        handle = ask(nvml.nvmlDeviceGetHandleByIndex, index)
        if handle is None:
            if ask.gave(nvml.NVML_ERROR_NO_PERMISSION, nvml.NVML_ERROR_NOT_SUPPORTED):
                return None
            # Of a GPU that is off the bus, many drivers say only "unknown error".
            lost = not ask.gave(nvml.NVML_ERROR_RESET_REQUIRED)
            return _Device(ask.noted_in(GpuReading(index, lost=lost)))
        pci = ask(nvml.nvmlDeviceGetPciInfo, handle)
        mig_mode = ask(nvml.nvmlDeviceGetMigMode, handle)
        known = GpuReading(
            index,
            gpus.pci_address(pci) if pci else None,
            ask(nvml.nvmlDeviceGetUUID, handle),
            model=ask(nvml.nvmlDeviceGetName, handle),
            is_divided=bool(mig_mode and mig_mode[0]),
        )
        return _Device(ask.noted_in(known), handle)

    def _choose(self, visible: Sequence[_Device], granted: Sequence[str]) -> None:
        """NVML ignores CUDA_VISIBLE_DEVICES. Like CUDA, it counts from 0 within a cgroup."""
        models = {device.known.model for device in visible} - {None}
        is_by_speed = os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
        numbers = {name for name in granted if name.isdecimal()}
        if len(models) > 1 and is_by_speed and 0 < len(numbers) < len(visible):
            reason = "CUDA numbers GPUs of several models its own way: set CUDA_DEVICE_ORDER"
            self._host = HostGpus("unusable", f"{reason}=PCI_BUS_ID")
            return
        uuids = [device.known.uuid for device in visible]
        unmatched = []
        for name in dict.fromkeys(granted):
            if name.startswith("MIG-"):
                device = self._instance(name, visible)
            else:
                place = gpus.place_of(name, uuids)
                device = None if place is None else visible[place]
            if device:
                self._devices.append(device)
            else:
                unmatched.append(name)
        nameless = [each for each in visible if not each.known.uuid and each not in self._devices]
        if nameless and any(not name.isdecimal() for name in unmatched):
            self._devices += nameless  # a lost GPU cannot tell its UUID
        else:
            self._host = replace(self._host, unmatched=tuple(unmatched))

    def _instance(self, name: str, visible: Sequence[_Device]) -> _Device | None:
        nvml, ask = self._nvml, _Calls(self._nvml, name)
        mig = ask(nvml.nvmlDeviceGetHandleByUUID, name)
        whole = ask(nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, mig) if mig else None
        for device in visible:
            if whole and _address(device.handle) == _address(whole):
                instance = ask(nvml.nvmlDeviceGetGpuInstanceId, mig)
                return _Device(replace(device.known, mig=name), whole, mig, instance)
        return None

    def _subscribe(self) -> None:
        nvml = self._nvml
        for handle in {_address(d.handle): d.handle for d in self._devices if d.handle}.values():
            with process_log.tolerate(log, "subscribe to a GPU's Xids", nvml.NVMLError):
                events = self._events or nvml.nvmlEventSetCreate()
                nvml.nvmlDeviceRegisterEvents(handle, nvml.nvmlEventTypeXidCriticalError, events)
                self._events = events

    def _read(self, device: _Device) -> GpuReading:
        nvml, handle = self._nvml, device.handle
        if handle is None:
            return device.known
        ask = _Calls(nvml, device.known.name)
        rows = ask(nvml.nvmlDeviceGetRemappedRows, handle)
        # Version 1 counts the driver's reserve as used, which alone can pass 512 MiB.
        memory = ask(nvml.nvmlDeviceGetMemoryInfo, device.mig_handle or handle, nvml.nvmlMemory_v2)
        listed = ask(nvml.nvmlDeviceGetComputeRunningProcesses, device.mig_handle or handle)
        links = range(nvml.NVML_NVLINK_MAX_LINKS)
        states = [ask(nvml.nvmlDeviceGetNvLinkState, handle, link) for link in links]
        up = [link for link in links if states[link]]

        def errors_of_links(counter: int) -> int | None:
            counts = [ask(nvml.nvmlDeviceGetNvLinkErrorCounter, handle, n, counter) for n in up]
            return sum(filter(None, counts)) if counts and None not in counts else None

        reading = replace(
            device.known,
            recovery_action=ask(self._recovery_action, handle),
            remap_pending=bool(rows[2]) if rows else None,
            remap_failed=bool(rows[3]) if rows else None,
            uncorrected_errors=ask(gpus.uncorrected_errors, nvml, handle),
            clock_reasons=ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle),
            nvlinks_up=len(up) if any(state is not None for state in states) else None,
            nvlinks_down=states.count(0),
            nvlink_replays=errors_of_links(nvml.NVML_NVLINK_ERROR_DL_REPLAY),
            nvlink_recoveries=errors_of_links(nvml.NVML_NVLINK_ERROR_DL_RECOVERY),
            memory_total=memory.total if memory else None,
            memory_used=memory.used if memory else None,
        )
        if listed is not None:
            holders = tuple(Holder(each.pid, each.usedGpuMemory) for each in listed)
            reading = replace(reading, holders=holders)
        return ask.noted_in(reading)

    def _recovery_action(self, handle: Any) -> int:
        (field,) = self._nvml.nvmlDeviceGetFieldValues(handle, [_RECOVERY_ACTION])
        if field.nvmlReturn:  # each field has a status of its own
            raise self._nvml.NVMLError(field.nvmlReturn)
        return int(field.value.uiVal)


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def serve(fd: int, *, subscribe: bool) -> None:
    """Answer the agent over one end of a socket pair, until it hangs up."""
    process_log.start()

    async def answer() -> None:
        # In threads, so that a reading that blocks holds up no Xid, and a hang-up is noticed.
        session = Session()
        opened = asyncio.ensure_future(future.in_thread(lambda: session.open(subscribe=subscribe)))

        async def read(_: ReadGpus) -> HostGpus:
            await asyncio.shield(opened)
            return await future.in_thread(session.read)

        async def await_xid(_: AwaitXid) -> Xid:
            await asyncio.shield(opened)
            if not session.is_subscribed:
                await asyncio.Event().wait()  # for ever, as no Xid can come
            return await future.in_thread(session.next_xid)

        handlers: wire.Handlers = {ReadGpus: read, AwaitXid: await_xid}
        connection = await wire.over(socket.socket(fileno=fd), "the agent", handlers)
        await connection.closed

    try:
        asyncio.run(answer())
    finally:
        process_log.flush()  # a fork ends with os._exit
