"""Collecting, printing and saving a benchmark's figures."""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict

from tests.site import ROOT, Site

PEERS = ROOT / ".venv-peers"
_BESIDE = {
    "nvrx": ["nvidia-resiliency-ext==0.4.1", "defusedxml", "pynvml", "nvidia-ml-py"],
    "nixl": ["nixl-cu12==1.5.2"],
}
_REQUIREMENTS = {
    "submitit": ["submitit"],
    "monarch": ["torchmonarch"],
    "torch": ["torch", "numpy", "torchft"],
}


class Figures:
    def __init__(self, name):
        self._path = ROOT / "benchmarks" / "results" / f"{name}.json"
        self._samples, self._shown = defaultdict(list), []

    def add(self, who, **values):
        for measure, value in values.items():
            self._samples[who, measure].append(value)

    def show(self, title, ours, peer=None, target=""):
        """`ours` and `peer` are (who, measure)."""
        sides = {" ".join(key): self._samples[key] for key in filter(None, (ours, peer))}
        medians = [statistics.median(samples) for samples in sides.values()]
        ratio = medians[0] / medians[1] if peer else None
        print(
            title + (f": ratio {ratio:.3f}" if peer else "") + f" (target: {target})" * bool(target)
        )
        for (side, samples), median in zip(sides.items(), medians, strict=True):
            spread = f"{min(samples):.3g} to {max(samples):.3g}, n={len(samples)}"
            print(f"    {side:<36} {median:8.3g}  ({spread})", flush=True)
        self._save({"title": title, "ratio": ratio, "target": target, "samples": sides})

    def show_count(self, title, key):
        """For samples that are true or false."""
        samples = self._samples[key]
        print(f"{title}: {' '.join(key)} in {sum(samples)} of {len(samples)}", flush=True)
        self._save({"title": title, "samples": {" ".join(key): samples}})

    def _save(self, figure):
        self._shown.append(figure)
        self._path.parent.mkdir(exist_ok=True)
        self._path.write_text(json.dumps({"version": 1, "figures": self._shown}, indent=1))


def peer_environment(name):
    """A peer's own virtual environment, installed on first use."""
    folder = PEERS / name
    if not (folder / ".ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [folder / "bin/pip", "install", "-qq", "-c", ROOT / "constraints.txt"]
        subprocess.run([*pip, *_REQUIREMENTS[name]], check=True)
        (folder / ".ready").touch()
    return folder


def peer_beside(name, python):
    """In a folder of its own, for PYTHONPATH, so that it runs on the very same libraries."""
    folder = PEERS / name
    if not (folder / ".ready").exists():
        pip = [python, "-m", "pip", "install", "-qq", "--no-deps", "--target", folder]
        subprocess.run([*pip, *_BESIDE[name]], check=True)
        (folder / ".ready").touch()
    return folder


@contextlib.contextmanager
def local_site():
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Site(folder)) as site:
        yield site


def last_json(output):
    return json.loads([line for line in output.splitlines() if line.startswith("{")][-1])
