"""GPUs for tests: a stand-in NVML library, which the real pynvml loads in any process.

    nvml = Nvml(folder, gpus=2)           # in a lab, a folder that its user can reach
    env = nvml.env()                      # for `meshctl up`; local hosts divide the GPUs
    nvml.set(gpu=1, remap_failed=1)       # at any time; `host=` for one host of a lab
    nvml.xid(79, gpu=1)                   # once `nvml.is_watched(gpu=1)`

A worker can do the same with `Nvml.of_this_process()`. There is no CUDA, so a trainer needs
`backend: gloo`.
"""

import ctypes
import os
import subprocess
from pathlib import Path

import pynvml

_SOURCE = Path(__file__).with_suffix(".c")
_VARIABLE = "STAND_IN_NVML"
INIT = "nvmlInitWithFlags"

READINGS = {
    *("count", "cuda", "one_machine"),  # of a host; the others are of a GPU
    *("model", "mig", "bar1", "chip_to_chip", "memory_used", "lingering", "clock_reasons"),
    *("ecc", "remap_pending", "remap_failed", "recovery_action", "field_error"),
    *("nvlinks", "nvlinks_down", "nvlink_replays", "nvlink_recoveries"),
    *("fabric_cluster", "fabric_clique", "fabric_state", "fabric_status"),
}


def pci(gpu):
    return f"0000:{0x10 + gpu:02x}:00.0"


def uuid(gpu):
    return f"GPU-{gpu:02d}-here"


class Nvml:
    """Where `host` or `gpu` is left out, a change is to all of them."""

    def __init__(self, folder, gpus=2, *, one_machine=True):
        """With `one_machine`, GPU 0 of one host is GPU 0 of the others too. In a lab it is not."""
        self._gpus, self._state = gpus, Path(folder) / "nvml" / "state"
        self._state.parent.mkdir(parents=True)
        self._state.touch()
        library = self._state.with_name("libnvidia-ml.so.1")
        subprocess.run(["gcc", "-shared", "-fPIC", "-Wall", "-o", library, _SOURCE], check=True)
        for path, mode in ((library.parent, 0o755), (library, 0o755), (self._state, 0o666)):
            path.chmod(mode)
        self.set(count=gpus, one_machine=one_machine)

    @classmethod
    def of_this_process(cls):
        found = cls.__new__(cls)
        found._state = Path(os.environ[_VARIABLE])
        return found

    def env(self, *, grant=True):
        """Leave `grant` off where SLURM sets CUDA_VISIBLE_DEVICES."""
        folders = [str(self._state.parent), os.environ.get("LD_LIBRARY_PATH")]
        env = {"LD_LIBRARY_PATH": ":".join(filter(None, folders)), _VARIABLE: str(self._state)}
        if grant:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(self._gpus)))
        return env

    def load_here(self, monkeypatch):
        """For this process and its forks, which are too late for LD_LIBRARY_PATH."""
        library = ctypes.CDLL(str(self._state.with_name("libnvidia-ml.so.1")))
        monkeypatch.setattr(pynvml, "nvmlLib", library)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        for name in (_VARIABLE, "CUDA_VISIBLE_DEVICES"):
            monkeypatch.setenv(name, self.env()[name])
        return self

    def set(self, *, host="*", gpu="*", **readings):
        """All at once. See READINGS."""
        assert readings.keys() <= READINGS
        self._add(host, gpu, readings)

    def fail(self, function, error, *, host="*", gpu="*"):
        """Make a C function, or "*" for every call on a GPU, return an NVML error. 0 mends it."""
        self._add(host, gpu, {f"error:{function}": error})

    def block(self, function, blocked=True, *, host="*", gpu="*"):
        self._add(host, gpu, {f"block:{function}": blocked})

    def xid(self, number, *, gpu=0, host="*", instance=""):
        """Only those who have subscribed by now will get it."""
        self._add(host, gpu, {"xid": f"{number} {instance}"})

    def hold(self, pid, nbytes, *, gpu=0, host="*"):
        """The process holds memory while it lives, and after that while `lingering` is set."""
        self._add(host, gpu, {"process": f"{pid} {nbytes}"})

    def is_watched(self, *, gpu=0, host=None):
        """Whether someone has subscribed to that GPU's Xids."""
        lines = (line.split() for line in self._state.read_text().splitlines())
        return any(
            words[1:3] == [str(gpu), "subscribed"] and host in (None, words[0]) for words in lines
        )

    def _add(self, host, gpu, values):
        with self._state.open("a") as state:
            for key, value in values.items():
                state.write(f"{host} {gpu} {key} {int(value) if value in (0, 1) else value}\n")
