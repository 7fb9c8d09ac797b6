"""Keeping a replica whose update has changed the model out of the others' collectives.

torchft loads a healing replica's state only when it commits, after its first all_reduce. And gloo
aborts whichever process is sent more than it expects, which may be the one that holds the model.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from meshctl.worker.compat.patch import Patch, expect
from meshctl.worker.compat.torchft import TORCHFT

SHAPE_CHECK = Patch(
    TORCHFT,
    "shape check",
    loss="an update that changes the model's tensors may crash the replicas that it joins",
    workaround="give such a change to `meshctl update --all-at-once`",
)


def patch() -> None:
    with SHAPE_CHECK.guard():
        manager_class = sys.modules["torchft"].Manager
        original = manager_class.wait_quorum
        expect(inspect.isfunction(original), "Manager.wait_quorum is not a method")
        checked: weakref.WeakSet[Any] = weakref.WeakSet()

        @functools.wraps(original)
        def wait_quorum(manager: Any, *args: Any, **kwargs: Any) -> Any:
            result, difference = original(manager, *args, **kwargs), None
            with SHAPE_CHECK.guard():
                if manager not in checked and (received := manager._pending_state_dict):
                    own = {key: take() for key, take in manager._user_state_dicts.items()}
                    difference = next(differences(own, received["user"]), None)
                    if difference is None:
                        checked.add(manager)
            if difference:
                raise RuntimeError(
                    f"{difference}, so this update cannot be rolled; "
                    "use `meshctl update --all-at-once`"
                )
            return result

        manager_class.wait_quorum = wait_quorum


def differences(own: Any, theirs: Any, path: str = "") -> Iterator[str]:
    """Describe each floating-point tensor whose shape differs between two states.

    Other tensors, such as a data loader's, may differ by right. A mapping that has no
    floating-point tensor in `own` is not compared, as a new optimizer's state is empty.
    """
    if not (isinstance(own, Mapping) and isinstance(theirs, Mapping)):
        return
    here, there = _shapes(own), _shapes(theirs)
    for key in here | there:
        if here and here.get(key) != there.get(key):
            yield (
                f"{path}{key} is {here.get(key, 'missing')} in the new code, "
                f"and {there.get(key, 'missing')} in the replicas that train"
            )
    for key in own.keys() & theirs.keys():
        inner = path if key == "default" and not path else f"{path}{key}."  # torchft's own key
        yield from differences(own[key], theirs[key], inner)


def _shapes(state: Mapping[Any, Any]) -> dict[Any, list[int]]:
    tensor = sys.modules["torch"].Tensor
    return {
        key: list(value.shape)
        for key, value in state.items()
        if isinstance(value, tensor) and value.is_floating_point()
    }
