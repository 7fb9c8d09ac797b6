"""Disks for the SLURM lab's hosts: one that stalls or fails as NFS does, and ones that fill."""

import contextlib
import os
import signal

import psutil

from tests.site import frozen

_UNCACHED = "attr_timeout=0,entry_timeout=0,negative_timeout=0,direct_io"


def _is_daemon(process):
    with contextlib.suppress(psutil.Error):
        return process.name() == "bindfs" and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def small_disks(site, name):
    """Each node has a disk of 2 MiB of its own at that folder. Yields a function that fills one."""
    folder, nodes = site.folder / name, [f"node{n}" for n in range(1, site.lab.nodes + 1)]
    site.run("mkdir", "-p", folder)

    def on(node, *command, check=True):
        site.lab("exec", "--root", "--on", node, *command, check=check)

    try:
        for node in nodes:
            on(node, "mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder)
        yield lambda node: on(node, "fallocate", "-l", "2M", folder / "filler")
    finally:
        for node in nodes:
            on(node, "umount", "--lazy", folder, check=False)


class SharedDisk:
    """Each host sees `folder`, or MESHCTL_HOME, through a FUSE daemon of its own. Tests do not."""

    def __init__(self, site, folder=None):
        self._lab, self._folder = site.lab, folder or site.home
        self.hosts = ["login", *(f"node{n}" for n in range(1, site.lab.nodes + 1))]
        self._daemons = {}
        site.run("mkdir", "-p", self._folder)

    def __enter__(self):
        for host in self.hosts:
            self._mount(host)
        return self

    def __exit__(self, *_):
        for host in list(self._daemons):
            self._kill(host)
            self._unmount(host)

    @contextlib.contextmanager
    def stalled(self, *hosts):
        """Every call blocks. With no hosts named, on all."""
        with frozen(*(self._daemons[host] for host in hosts or self.hosts)):
            yield

    @contextlib.contextmanager
    def failing(self, *hosts):
        """Every call fails, and files that were open stay broken."""
        for host in hosts or self.hosts:
            self._kill(host)
        try:
            yield
        finally:
            for host in hosts or self.hosts:
                self._unmount(host)
                self._mount(host)

    def _mount(self, host):
        bindfs = "bindfs", "-o", _UNCACHED, self._folder, self._folder
        self._lab("exec", "--root", "--on", host, *bindfs)
        daemons = (p for p in self._lab.processes_on(host) if _is_daemon(p))
        self._daemons[host] = max(daemons, key=psutil.Process.create_time).pid

    def _kill(self, host):
        with contextlib.suppress(ProcessLookupError):  # its host may have been off
            os.kill(self._daemons.pop(host), signal.SIGKILL)

    def _unmount(self, host):
        self._lab("exec", "--root", "--on", host, "umount", "--lazy", self._folder, check=False)
