"""Tells which NCCL and which network plugins a worker would load, without importing torch.

Usage: python meshctl_start.py meshctl.worker.nccl_libraries [VALUE OF NCCL_NET_PLUGIN]
"""

import contextlib
import ctypes
import sys
from pathlib import Path
from typing import Any

from meshctl.worker import result

_DEFAULT_PLUGIN = "libnccl-net.so"
_EFA_PLUGINS = ("libnccl-net-ofi.so", "libnccl-net-aws-ofi.so")
_INTERFACE_VERSIONS = range(32, 1, -1)  # NCCL takes the newest ncclNetPlugin_vN that it knows


def _from_wheels(pattern: str) -> list[Path]:
    return [path for folder in sys.path for path in sorted(Path(folder).glob(f"nvidia/{pattern}"))]


def version() -> str | None:
    """LD_PRELOAD beats the NCCL of torch's wheels, which beats conda's and the system's."""
    bundled = map(str, _from_wheels("nccl/lib/libnccl.so.2"))
    for library in (None, *bundled, f"{sys.prefix}/lib/libnccl.so.2", "libnccl.so.2"):
        with contextlib.suppress(OSError, AttributeError):  # the next may be there
            code = ctypes.c_int()
            ctypes.CDLL(library).ncclGetVersion(ctypes.byref(code))
            return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"
    return None


def _load(name: str, errors: list[str]) -> ctypes.CDLL | None:
    """The plugin that NCCL would open for one entry of NCCL_NET_PLUGIN."""
    files = [name]
    if "/" not in name:
        files.append(f"libnccl-net-{name}.so")
        # NCCL's dlopen also searches the run paths of the libraries that led to it.
        folders = [*_from_wheels("nccl/lib"), Path(sys.prefix, "lib")]
        files += [str(folder / file) for file in files for folder in folders]
    for file in files:
        try:
            return ctypes.CDLL(file)
        except OSError as error:
            if not str(error).startswith(f"{file}: cannot open shared object file: No such"):
                errors.append(f"{file}: {str(error).removeprefix(f'{file}: ')}")
    return None


def _network(plugin: ctypes.CDLL) -> str | None:
    """Its name for NCCL_NET, which is the first member of every version of the interface."""
    for number in _INTERFACE_VERSIONS:
        with contextlib.suppress(ValueError):  # it lacks this version
            name = ctypes.c_char_p.in_dll(plugin, f"ncclNetPlugin_v{number}").value
            return name.decode(errors="replace") if name else "unnamed"
    return None


def describe(wanted: str) -> dict[str, Any]:
    # A plugin may need CUDA's runtime, which torch would have loaded by then.
    for runtime in _from_wheels("*/lib/libcudart.so.*"):
        with contextlib.suppress(OSError):  # then the plugin's own error tells
            ctypes.CDLL(str(runtime))
    names = [] if wanted.lower() == "none" else (wanted or _DEFAULT_PLUGIN).split(",")
    networks: list[str] = []
    errors: list[str] = []
    for name in filter(None, names):
        plugin = _load(name, errors)
        if plugin and (network := _network(plugin)):
            networks.append(network)
        elif plugin:
            errors.append(f"{name}: it is no network plugin")
    unnamed = (name for name in _EFA_PLUGINS if _load(name, []))
    return {
        "version": version(),
        "networks": networks,
        "errors": errors,
        "unnamed_efa_plugin": next(unnamed, None),
    }


if __name__ == "__main__":
    result.say(describe(sys.argv[1] if sys.argv[1:] else ""))
