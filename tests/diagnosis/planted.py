"""Running a trainer with a planted hang, and what `meshctl why` must say of it."""

import random
import shutil

from tests.site import PROGRAMS, eventually

ANYWHERE = ("sleep", "spin", "gil", "stop", "lock", "loader", "loader-child", "backward")
IN_A_PLAIN_LOOP = ("skip", "extra", "mismatch", "subgroup", "before-init", "before-step", "at-exit")
HANGS = {
    "ddp": (*ANYWHERE, *IN_A_PLAIN_LOOP),
    "fsdp": ("sleep", "gil", "loader-child", "backward", "skip"),
    "torchft": ("sleep", "gil", "stop", "loader-child", "between-steps"),
    "hf": ("sleep", "gil", "loader", "loader-child"),
    "lightning": ("sleep", "stop", "loader", "loader-child"),
}


class PlantedHang:
    def __init__(self, site, trainer, kind, *, ranks=4, seed=0, python="python", **sections):
        self.site, self._is_torchft = site, trainer == "torchft"
        self.culprit = random.Random(f"{trainer} {kind} {seed}").randrange(ranks)
        shutil.copy(PROGRAMS / "hangs.py", site.folder)
        mesh = {"hosts_per_replica": 2, "procs_per_host": ranks // 2}
        command = f"{python} hangs.py {trainer} {kind} {self.culprit}"
        self.config = site.config(
            mesh={"replicas": ranks} if self._is_torchft else mesh,
            trainer={"command": command, **sections.pop("trainer_keys", {})},
            **sections,
        )

    def start(self):
        self.site.cli("up", self.config, "--detach")
        eventually(self.line, "the hang", timeout=280)
        return self

    def line(self):
        planted = self.site.folder / "planted"
        return planted.read_text() if planted.exists() else ""

    def why(self):
        """Its first answer in which the run is held up, once all have come as far as they can."""
        answers = []

        def has_settled():
            found = self.site.json("why")
            answers.append((found["verdict"], [group["stack"] for group in found["stacks"]]))
            is_held = found["verdict"] in ("hung", "slow")
            return is_held and answers[-2:] == answers[-1:] * 2 and found

        return eventually(has_settled, "a verdict")

    def is_named_by(self, found):
        """Exactly the culprit, and its line."""
        who = (self.culprit, 0) if self._is_torchft else (0, self.culprit)
        named = [(c["replica"], c["rank"], c["where"].partition(" ")[2]) for c in found["culprits"]]
        return named == [(*who, f"(hangs.py:{self.line()})")]
