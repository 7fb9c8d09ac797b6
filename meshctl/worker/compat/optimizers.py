"""The steps of a script that reports none, from torch's optimizers."""

import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from meshctl.worker import reports, steps
from meshctl.worker.compat.patch import TORCH, Patch
from meshctl.worker.compat.torch import read_later, uncompiled

OPTIMIZER_STEPS = Patch(
    TORCH,
    "optimizer steps",
    loss="meshctl does not see this worker's steps",
    workaround="call meshctl.progress(step) after each step",
)

_MADE_UP_STEPS = 2  # an optimizer may count this many merely from setting its state up


class _Counter:
    """With several optimizers, a new step begins when one steps for the second time in it."""

    def __init__(self) -> None:
        self._number = 0
        self._is_absolute = True
        self._stepped_in: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._loaded: list[Callable[[], float | None]] = []  # the counts in a checkpoint
        self._has_loaded_weights = False

    def weights_loaded(self) -> None:
        self._has_loaded_weights = True

    def state_loaded(self, state: Mapping[Any, Any]) -> None:
        count = None if self._number else _count_in(state)
        if count is not None:
            self._loaded.append(read_later(count) if hasattr(count, "device") else lambda: count)

    def stepped(self, optimizer: Any) -> None:
        if not self._number:
            if _is_setting_up():
                return
            self._begin(optimizer)
        elif self._stepped_in and self._stepped_in.get(optimizer) != self._number:
            self._stepped_in[optimizer] = self._number
            return
        else:
            self._number += 1
        self._stepped_in[optimizer] = self._number
        steps.infer(self._number, is_absolute=self._is_absolute)

    def _begin(self, optimizer: Any) -> None:
        """Number the first step.

        That is the run's true step if the optimizer keeps a count, or if no weights were loaded.
        """
        counts = [int(count) + 1 for read in self._loaded if (count := read()) is not None]
        own = _count_in(optimizer.state)  # which a checkpoint may have filled in place
        if own is not None and getattr(own, "is_cpu", True) and own > _MADE_UP_STEPS:
            counts.append(int(own))
        self._number = max(counts, default=1)
        self._is_absolute = bool(counts) or not self._has_loaded_weights


def _count_in(state: Mapping[Any, Any]) -> Any:
    """Adam and its kin keep one for each parameter. SGD has none."""
    first = next(iter(state.values()), None)
    return first.get("step") if isinstance(first, Mapping) else None


def _is_setting_up() -> bool:
    """torch.distributed.checkpoint steps an optimizer once, to have a state to load into."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "_init_optim_state":
        frame = frame.f_back
    return frame is not None


def _may_break_the_graph() -> bool:
    """Not under `fullgraph=True`. torch.compile calls this as it traces, and keeps the answer."""
    with OPTIMIZER_STEPS.guard():
        from torch._dynamo.symbolic_convert import InstructionTranslator

        tracer = InstructionTranslator.current_tx()
        return not (tracer.one_graph or getattr(tracer, "error_on_graph_break", False))
    return False


# As `torch.compiler.assume_constant_result` does, but without its slow import.
vars(_may_break_the_graph)["_dynamo_marked_constant"] = True


def count_steps() -> None:
    """Call once torch is imported."""
    with OPTIMIZER_STEPS.guard():
        import torch
        from torch.nn import Module
        from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

        counter = _Counter()

        def stepped(optimizer: Any) -> None:
            if steps.may_infer:
                try:  # which costs a step nothing, unlike the guard
                    counter.stepped(optimizer)
                except Exception as error:
                    steps.may_infer = False
                    OPTIMIZER_STEPS.warn(repr(error))

        def loaded(state_dict: Any = None, **_: object) -> None:
            counter.state_loaded(state_dict["state"])

        outside_the_graph = uncompiled(stepped)

        def hook(optimizer: Any, *_: object) -> None:
            if not torch.compiler.is_compiling():
                stepped(optimizer)
            elif _may_break_the_graph():
                outside_the_graph(optimizer)

        register_optimizer_step_post_hook(hook)
        _after(Module, "load_state_dict", lambda *_, **__: counter.weights_loaded())
        _after(Optimizer, "load_state_dict", loaded)
        _after(Optimizer, "state_dict", lambda: reports.send("saved"))


def _after(owner: type, name: str, action: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        with OPTIMIZER_STEPS.guard():
            action(*args, **kwargs)
        return result

    setattr(owner, name, method)
