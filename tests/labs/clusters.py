"""The two labs as Python objects: real SLURM in namespaces, and real verbs in QEMU guests."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.site import ROOT, Site, eventually

HERE = Path(__file__).parent
_SBIN = f"{os.environ['PATH']}:/usr/sbin:/sbin"
# AVX2, without what QEMU cannot emulate or, like fast string moves, emulates slowly.
_WITH_AVX2 = "Haswell-noTSX,-erms,-smep,-pcid,-invpcid,-x2apic,-tsc-deadline"


class Lab:
    script: Path
    tools = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "nft")

    @classmethod
    def missing(cls):
        """Why this lab cannot run here, if it cannot."""
        if os.geteuid() != 0:
            return "the labs need root"
        lacking = [tool for tool in cls.tools if not shutil.which(tool, path=_SBIN)]
        return f"not installed: {', '.join(lacking)}" if lacking else None

    def __init__(self, nodes):
        self.nodes = nodes
        self.name = f"mc{os.getpid()}"
        self.root = Path(tempfile.mkdtemp(prefix="meshctl-lab-", dir="/tmp"))
        self.root.chmod(0o755)
        self.env = {**os.environ, "PATH": _SBIN}

    def __call__(self, *args, check=True):
        command = [self.script, *map(str, args)]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=400)
        assert not (check and done.returncode), f"{args}: {done.stdout}{done.stderr}"
        return done.stdout

    def __enter__(self):
        try:
            self.up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.down()
        shutil.rmtree(self.root)

    def up(self):
        self("up", self.nodes)

    def down(self):
        self("down")


class LabSite(Site):
    defaults = {"allocator": "slurm"}  # noqa: RUF012

    def __init__(self, lab, folder):
        super().__init__(folder)
        self.lab = lab

    def jobs(self):
        return self.run("squeue", "-ho", "%i").stdout.split()

    def close(self):
        with contextlib.suppress(AssertionError):
            if jobs := self.jobs():
                self.run("scancel", *jobs)
        super().close()


class SlurmLab(Lab):
    """Nodes of 8 CPUs and 4 GPUs of the type `fake`, with a prolog and an epilog.

    Unless `unconfined()` says otherwise, a step can open only its own GPUs, and the kernel kills
    in a job that outgrows its memory: 16000M for each CPU, or what it asks for.
    """

    script = HERE / "slurm-lab.sh"

    def __init__(self, nodes, conf="", exports=()):
        super().__init__(nodes)
        self.dir = self.root / "lab"
        self.exports = [ROOT, Path(sys.prefix), *exports]
        self.env |= {
            "SLURMLAB_NAME": self.name,
            "SLURMLAB_DIR": str(self.dir),
            "SLURMLAB_EXPORT": ":".join(map(str, self.exports)),
            "SLURMLAB_CONF": conf,
        }
        self._hurt = {}

    def unconfined(self):
        """Why memory and devices are not confined, if they are not: `needs(lab.unconfined())`."""
        if not (self.dir / "cgroups.list").read_text():
            return "no version 1 memory and devices cgroups"
        return None

    @contextlib.contextmanager
    def hook(self, kind, script, *nodes):
        """Root runs `script` with sh as the "prolog" or "epilog" of the nodes, or else of all.

        SLURM drains a node where it fails. Leaving the block resumes them.
        """
        nodes = nodes or [f"node{n}" for n in range(1, self.nodes + 1)]
        files = [self.dir / "hooks" / f"{kind}.{node}" for node in nodes]
        for file in files:
            file.write_text(f"{script}\n")
        try:
            yield
        finally:
            for file in files:
                file.unlink()
            drained = self("exec", "sinfo", "-hNp", "batch", "-t", "drain", "-o", "%N").split()
            for node in drained:
                self("exec", "--root", "scontrol", "update", f"node={node}", "state=resume")

    @contextlib.contextmanager
    def configured(self, line):
        """With one more line in slurm.conf, such as "PrologFlags=Alloc"."""
        conf = self.dir / "etc" / "slurm" / "slurm.conf"
        before = conf.read_text()
        try:
            conf.write_text(f"{before}{line}\n")
            self("exec", "--root", "scontrol", "reconfigure")
            yield
        finally:
            conf.write_text(before)
            self("exec", "--root", "scontrol", "reconfigure")

    def held_in(self, kind, *nodes):
        """A "prolog" or "epilog" that lasts until the block is left."""
        return self.hook(kind, 'while [ -e "$0" ]; do sleep 0.2; done', *nodes)

    def exported(self, folder):
        return self.dir / "export" / str(self.exports.index(folder))

    def site(self):
        folder = Path(tempfile.mkdtemp(dir=self.dir / "home"))
        shutil.chown(folder, 47000, 47000)
        folder.chmod(0o755)
        return SlurmSite(self, folder)

    def power_off(self, node):
        self._hurt[node] = "start-node"
        self("kill-node", node)

    def cut(self, node):
        self._hurt[node] = "heal"
        self("cut", node)

    @contextlib.contextmanager
    def only_ipv6_between(self, *numbers):
        """A second network, with the lab's user kept off the first except to talk to SLURM."""
        switch, nodes = f"{self.name}-switch", {n: f"{self.name}-node{n}" for n in numbers}
        nodes[254] = f"{self.name}-login"
        others = ", ".join(f"10.77.0.{n}" for n in numbers)
        rules = (
            "add table ip six; add chain ip six out { type filter hook output priority 0; }; "
            f"add rule ip six out meta skuid 47000 ip daddr {{ {others} }} "
            "tcp dport != { 6818, 61001-63000 } tcp flags == syn drop"
        )

        def ip(*words):
            subprocess.run(["ip", *" ".join(words).split()], env=self.env, check=True)

        for n, node in nodes.items():
            ip(f"-n {switch} link add six{n} up master br0 type veth peer name six netns {node}")
            ip(f"-n {node} address add fd77::{n}/64 dev six nodad")
            ip(f"-n {node} link set six up")
            ip(f"netns exec {node} nft", rules)
        try:
            yield
        finally:
            for n, node in nodes.items():
                ip(f"-n {switch} link del six{n}")
                ip(f"netns exec {node} nft delete table ip six")

    @contextlib.contextmanager
    def firewall(self, node):
        """The node answers SLURM, and drops every other connection."""
        rules = (
            "add table ip wall; add chain ip wall in { type filter hook input priority 0; }; "
            "add rule ip wall in iif != lo tcp dport != 6818 tcp flags == syn drop"
        )
        nft = ["ip", "netns", "exec", f"{self.name}-{node}", "nft"]
        subprocess.run([*nft, rules], env=self.env, check=True)
        try:
            yield
        finally:
            subprocess.run([*nft, "delete table ip wall"], env=self.env, check=True)

    @contextlib.contextmanager
    def throttled(self, node, rate):
        """What the node sends."""
        qdisc = ["tc", "-n", f"{self.name}-{node}", "qdisc"]
        limit = ["tbf", "rate", rate, "burst", "32k", "latency", "200ms"]
        subprocess.run([*qdisc, "add", "dev", "eth0", "root", *limit], env=self.env, check=True)
        try:
            yield
        finally:
            subprocess.run([*qdisc, "del", "dev", "eth0", "root"], env=self.env, check=True)

    def processes_on(self, host):
        """Those that descend from its init, as all of SLURM's and every orphan do."""
        init = int((self.dir / "run" / f"{host}.pid").read_text())
        return psutil.Process(init).children(recursive=True)

    def pid_on(self, host, pid):
        """This machine's number for a process that has `pid` on `host`."""
        for process in self.processes_on(host):
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if re.search(rf"(?m)^NSpid:.*\s{pid}$", status):
                    return process.pid
        raise LookupError(f"{host} has no process {pid}")

    def controller(self):
        return self.pid_on("login", int((self.dir / "run" / "slurmctld.lock").read_text()))

    @contextlib.contextmanager
    def unplugged(self, *nodes):
        for node in nodes:
            self.cut(node)
        try:
            yield
        finally:
            for node in nodes:
                self("heal", node)
                self._hurt.pop(node, None)

    def mend(self):
        for node, remedy in self._hurt.items():
            self(remedy, node)
        self._hurt.clear()

    def wait_idle(self):
        self.mend()

        def idle():
            return (
                self("exec", "sinfo", "-hp", "batch", "-o", "%t %D").strip() == f"idle {self.nodes}"
            )

        eventually(idle, "an idle cluster", 120)


class SlurmSite(LabSite):
    """The login host, as the unprivileged user."""

    def __init__(self, lab, folder):
        super().__init__(lab, folder)
        self.python = str(lab.exported(Path(sys.prefix)) / "bin" / "python")
        self.env["PYTHONPATH"] = str(lab.exported(ROOT))
        self.options = []

    def wrap(self, argv, env):
        lab = [f"{name}={value}" for name, value in self.lab.env.items() if "SLURMLAB" in name]
        return ["env", *lab, self.lab.script, "exec", *self.options, *super().wrap(argv, env)]


class RoceLab(Lab):
    script = HERE / "softroce-lab.sh"
    tools = (*Lab.tools, "qemu-system-x86_64", "busybox", "cpio", "xz", "depmod")

    def __init__(self, nodes):
        super().__init__(nodes)
        self.share = self.root / "share"
        self.env |= {"LAB_NAME": self.name, "LAB_DIR": str(self.root)}
        if "OPENBLAS_CORETYPE" in os.environ:  # jobs inherit it, so the guests need such a CPU
            self.env.setdefault("LAB_CPU_MODEL", _WITH_AVX2)

    def up(self):
        super().up()
        self._slurm("start")

    def down(self):
        if (self.share / "slurm" / "slurmctld.pid").exists():
            self._slurm("stop", check=False)
        super().down()

    def _slurm(self, verb, check=True):
        command = [HERE / "slurm-in-lab.sh", verb, self.share / "slurm"]
        subprocess.run(command, env=self.env, check=check, timeout=300, stdout=subprocess.DEVNULL)

    def site(self):
        return RoceSite(self, tempfile.mkdtemp(dir=self.share))

    def counter(self, node, rail, name):
        path = f"/sys/class/infiniband/rxe{rail}/ports/1/hw_counters/{name}"
        return int(self("exec", node, "cat", path))


class RoceSite(LabSite):
    """The machine that runs the guests, as their login host."""

    # An emulated host that imports torch can be deaf for a long while.
    defaults = {"allocator": "slurm", "recovery": {"host_timeout": "30s"}}  # noqa: RUF012

    def __init__(self, lab, folder):
        super().__init__(lab, folder)
        self.env["SLURM_CONF"] = str(lab.share / "slurm" / "slurm.conf")
        self.guest = None

    def wrap(self, argv, env):
        lab = [f"{name}={value}" for name, value in self.lab.env.items() if name.startswith("LAB_")]
        where = ["exec", str(self.guest)] if self.guest else ["host"]
        return ["env", *lab, self.lab.script, *where, *super().wrap(argv, env)]
