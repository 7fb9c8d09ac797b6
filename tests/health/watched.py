"""A detached run of obedient.py, with one replica."""

import shutil

from tests.site import PROGRAMS, eventually


class Watched:
    def __init__(self, site, *, env=None, **sections):
        self.site = site
        shutil.copy(PROGRAMS / "obedient.py", site.folder)
        site.run("mkdir", "-p", "data")
        trainer = {"command": "python obedient.py", "backend": "gloo"}
        health = {"paths": [str(site.folder / "data")], "gpu_test": False, "collective": "off"}
        site.cli("up", site.config(trainer=trainer, health=health, **sections), "--detach", env=env)
        self.starts = 0
        self.wait_for_a_start()

    def wait_for_a_start(self):
        """Returns each rank's host."""
        self.starts += 1
        self.site.wait_event("replica_joined", self.starts)
        self.workers = self.site.events("replica_started")[-1]["workers"]
        self.hosts = [worker["host"] for worker in self.workers]
        return self.hosts

    def order(self, name, rank=0):
        self.site.write("draft", name).rename(self.site.folder / f"order.{rank}")

    def failure(self):
        """That of the latest start."""
        return self.site.wait_event("replica_failed", self.starts)

    def spare(self):
        (name,) = (host["name"] for host in self.site.status()["hosts"] if host["role"] == "spare")
        return name

    def wait_for_alarms(self, count, **fields):
        eventually(lambda: len(self.site.events("alarm", **fields)) >= count, f"alarms {fields}")

    def history(self):
        return sorted(path.parent.name for path in self.site.home.glob("history/*/*.json"))

    def assert_no_host_is_blamed(self):
        for kind in ("host_excluded", "host_suspected", "host_lost"):
            assert self.site.events(kind) == []
        assert self.history() == []
