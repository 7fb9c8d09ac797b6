"""JSON messages, with descriptors, between a vault and the processes on its host."""

import json
import os
import socket
from collections.abc import Sequence
from typing import Any

from meshctl import variables
from meshctl.errors import MeshError

_HEADER = 8  # bytes, which give a message's length
_MAX_DESCRIPTORS = 1


class VaultLine:
    """It blocks, and raises OSError once the other end has gone."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock

    @classmethod
    def to_the_vault(cls) -> "VaultLine":
        line = cls(socket.socket(socket.AF_UNIX))
        line._socket.connect(f"\0{os.environ[variables.VAULT]}")  # an abstract address
        return line

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        body = json.dumps(message).encode()
        socket.send_fds(self._socket, [len(body).to_bytes(_HEADER, "big")], fds)
        self._socket.sendall(body)

    def receive(self) -> tuple[Any, list[int]]:
        header, fds, _, _ = socket.recv_fds(self._socket, _HEADER, _MAX_DESCRIPTORS)
        for fd in fds:
            os.set_inheritable(fd, False)
        header += self._read(_HEADER - len(header))
        return json.loads(self._read(int.from_bytes(header, "big"))), fds

    def ask(
        self, what: str, timeout: float, fds: Sequence[int] = (), /, **fields: object
    ) -> tuple[Any, list[int]]:
        """The answer, and its descriptors. A refusal raises MeshError."""
        try:
            self._socket.settimeout(timeout)
            self.send({"ask": what, **fields}, fds)
            reply, given = self.receive()
        except BaseException:
            self.close()  # or a late answer would be taken for the next one
            raise
        if "error" in reply:
            raise MeshError(reply["error"])
        return reply["answer"], given

    def close(self) -> None:
        self._socket.close()

    def _read(self, length: int) -> bytes:
        data = bytearray()
        while len(data) < length:
            if not (piece := self._socket.recv(length - len(data))):
                raise ConnectionError("the other end has gone")
            data += piece
        return bytes(data)
