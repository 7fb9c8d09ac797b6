"""Finding the sockets that torch has opened for one process group, and cutting them.

gloo's abort does not interrupt a collective, and nothing tells which sockets are a group's. But
each group polls its own through an epoll instance that it makes, and Linux lists what that watches.
"""

import contextlib
import os
import re
import socket
from collections.abc import Collection, Iterator
from pathlib import Path

_WATCHED = re.compile(r"(?m)^tfd: *(\d+) .* ino:([0-9a-f]+)")


def open_files() -> dict[int, int]:
    """The descriptors of sockets and pipes, by their inodes. Take this before a group is made."""
    found = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):  # it has been closed meanwhile
            if inode := re.fullmatch(r"(?:socket|pipe):\[(\d+)\]", str(link.readlink())):
                found[int(inode[1])] = int(link.name)
    return found


def of_new_gloo_group(before: Collection[int]) -> set[int]:
    """The files by which a new group is known. An event loop of the script's has older ones too."""
    new = open_files().keys() - before
    return {inode for watched in _epolls() if watched.keys() <= new for inode in watched}


def cut_gloo_group(known_by: Collection[int]) -> None:
    """Every collective of that group then fails with an ordinary error.

    Cutting only a lost peer's would not do: a rank may wait for a live one that has given up.
    """
    for watched in _epolls():
        if not watched.keys().isdisjoint(known_by):
            for inode, fd in watched.items():
                _shut_down(fd, inode)


def cut_new_clients(port: int, before: Collection[int]) -> None:
    """A client that waits for an answer from that port then fails."""
    for inode, fd in open_files().items():
        if inode not in before:
            _shut_down(fd, inode, port)


def _shut_down(fd: int, inode: int, only_to_port: int | None = None) -> None:
    """Through a copy, so that the number cannot pass to another file after our look."""
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):  # it is no connected socket
        copy = os.dup(fd)
        stack.callback(os.close, copy)
        if os.fstat(copy).st_ino == inode:
            # With SOCK_NONBLOCK, Python takes the socket's mode as it is, and does not change it.
            peer = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=copy)
            stack.callback(peer.detach)
            address = peer.getpeername()
            if isinstance(address, tuple) and only_to_port in (None, address[1]):
                peer.shutdown(socket.SHUT_RDWR)


def _epolls() -> Iterator[dict[int, int]]:
    """For each instance, the descriptors that it watches, by their inodes."""
    for link in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):
            if str(link.readlink()) == "anon_inode:[eventpoll]":
                info = Path("/proc/self/fdinfo", link.name).read_text()
                yield {int(inode, 16): int(fd) for fd, inode in _WATCHED.findall(info)}
