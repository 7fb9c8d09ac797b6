"""Timing what a rank spends on waiting for other ranks, and on its data loader.

On a GPU the host runs ahead, so a wait lies between two events in the stream, which are read once
the GPU has passed them.
"""

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple

from meshctl.worker import watcher
from meshctl.worker.compat.patch import TORCH, Patch, expect
from meshctl.worker.compat.torch import has_compiled, uncompiled
from meshctl.worker.pace import stopwatch

WAITS = Patch(
    TORCH,
    "waits",
    loss="meshctl cannot find a straggler",
    workaround="set recovery.stragglers to off",
)

# ProcessGroup's methods, under their old and new names. On NCCL they return no work to wait for.
_COLLECTIVES = (
    "allreduce allgather alltoall barrier broadcast reduce_scatter _allgather_base alltoall_base "
    "_reduce_scatter_base all_gather_single all_to_all_single reduce_scatter_single"
)

_cuda: Any = None  # torch.cuda, if the ranks meet on GPUs
_is_waiting = False  # waits nest, as when torchft waits for torch's work


class _Instant(NamedTuple):
    on_host: float  # by the monotonic clock
    on_gpu: Any  # an event in the stream, if there is one


def time_waits() -> None:
    """Call between two steps."""
    global _cuda
    with WAITS.guard():
        torch = sys.modules["torch"]
        dist, torchft = torch.distributed, sys.modules.get("torchft")
        _wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", _as_loading)
        if not dist.is_available():
            return
        has_nccl = dist.is_initialized() and "nccl" in dist.get_backend_config()
        if torch.cuda.is_initialized() and (has_nccl or torchft):
            # Without set_device, an event would cost GPU 0 a context for every rank.
            if not torch._C._cuda_hasPrimaryContext(torch.cuda.current_device()):
                return
            _cuda, stopwatch.read_spans = torch.cuda, _read_spans
            for name in filter(functools.partial(hasattr, dist.ProcessGroup), _COLLECTIVES.split()):
                _wrap(dist.ProcessGroup, name, _as_waiting)
        _wrap(dist.Work, "wait", _as_waiting)
        _wrap(torch._C.Future, "wait", _as_waiting)
        if torchft:
            _wrap(torchft.Manager, "wait_quorum", _as_waiting)
            _wrap(torchft.Manager, "should_commit", _as_waiting)
        _wrap(torch.autograd, "_engine_run_backward", _with_its_ending_as_waiting)
        stopwatch.sees_waits = True


def _wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)
    expect(callable(original), f"{name} is no function")
    wrapped = wrapper(original)
    # For a subclass in Python, pybind11 takes this for an override, and calls it for ever, unless
    # it sees that the call comes from a frame of that name, with that object as its first argument.
    wrapped.__code__ = wrapped.__code__.replace(co_name=name)
    wrapped = uncompiled(wrapped) if has_compiled() else wrapped
    setattr(owner, name, functools.wraps(original)(wrapped))


def _as_loading(original: Any) -> Any:
    def load(iterator: Any) -> Any:
        began = time.monotonic()
        try:
            return original(iterator)
        finally:
            if get_ident() == watcher.training_thread:
                stopwatch.step.loading += time.monotonic() - began

    return load


def _as_waiting(original: Any) -> Any:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        global _is_waiting
        if _is_waiting or not _holds_up_the_step():
            return original(self, *args, **kwargs)
        _is_waiting, began = True, _mark()
        try:
            return original(self, *args, **kwargs)
        finally:
            _is_waiting = False
            _add_wait(began)

    return wait


def _holds_up_the_step() -> bool:
    """Whether this thread is the one that trains, or that of a backward pass on a GPU."""
    if get_ident() == watcher.training_thread:
        return True
    return bool(_cuda) and sys.modules["torch"]._C._current_graph_task_id() >= 0


def _with_its_ending_as_waiting(original: Any) -> Any:
    """DDP waits for its gradients in C++, in a callback after the pass. Ours is queued before."""
    torch = sys.modules["torch"]
    queue_callback = torch.autograd.Variable._execution_engine.queue_callback

    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        root = getattr(outputs[0], "grad_fn", None) if outputs else None
        if root is None or _is_waiting or not _holds_up_the_step() or _is_being_traced():
            return original(outputs, *args, **kwargs)
        endings: list[tuple[_Instant, tuple[float, int]]] = []
        step = stopwatch.step

        def pass_has_ended() -> None:
            endings.append((_mark(), step.waits_so_far()))

        hook = root.register_prehook(lambda _: queue_callback(pass_has_ended))
        try:
            return original(outputs, *args, **kwargs)
        finally:
            hook.remove()
            if endings:
                began, so_far = endings[0]
                step.forget_waits_after(so_far)  # FSDP's callback has waits of its own
                _add_wait(began)

    return run_backward


def _is_being_traced() -> bool:
    """Compiled autograd would take our hook into its graph."""
    compiled = sys.modules.get("torch._dynamo.compiled_autograd")
    is_compiled = getattr(compiled, "compiled_autograd_enabled", False)
    return bool(is_compiled or sys.modules["torch"].compiler.is_compiling())


def _mark() -> _Instant:
    event = None
    if _cuda:
        with WAITS.guard(), contextlib.suppress(RuntimeError):  # a GPU's fault is the script's news
            if not _cuda.is_current_stream_capturing():
                event = _cuda.Event(enable_timing=True)
                event.record()
    return _Instant(time.monotonic(), event)


def _add_wait(began: _Instant) -> None:
    ended = _mark()
    stopwatch.step.waiting += ended.on_host - began.on_host
    if began.on_gpu and ended.on_gpu:
        stopwatch.step.add_span(began.on_gpu, ended.on_gpu)


def _read_spans(spans: list[tuple[Any, Any]]) -> float | None:
    """Their seconds, or None while the GPU has yet to pass one."""
    with WAITS.guard(), contextlib.suppress(RuntimeError):
        if _cuda.is_current_stream_capturing() or not all(e.query() for s in spans for e in s):
            return None
        return float(sum(start.elapsed_time(end) for start, end in spans) / 1000)
    stopwatch.sees_waits = False
    return 0
