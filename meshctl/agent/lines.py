"""Sending lines to a process's stdin, where only the newest matters."""

import asyncio
import logging
import os

log = logging.getLogger(__name__)


class LinePipe:
    """Never blocks, and never cuts a line short. `fd` is the process's end."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.fd, self._sink = os.pipe()
        os.set_blocking(self._sink, False)
        self._begun = b""  # the rest of a line that is partly sent
        self._newest = b""
        self._closed = False

    def begin(self) -> None:
        """Call once the process has its copy of `fd`, or has failed to start."""
        os.close(self.fd)

    def tell(self, line: str) -> None:
        if not self._closed:
            self._newest = line.removesuffix("\n").encode(errors="backslashreplace") + b"\n"
            self._send()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.remove_writer(self._sink)
            os.close(self._sink)

    def _send(self) -> None:
        try:
            while self._begun or self._newest:
                if self._begun:
                    self._begun = self._begun[os.write(self._sink, self._begun) :]
                else:
                    sent = os.write(self._sink, self._newest)
                    self._begun, self._newest = self._newest[sent:], b""
        except BlockingIOError:
            self._loop.add_writer(self._sink, self._send)
        except BrokenPipeError:
            log.debug("a process has stopped reading its lines")
            self.close()
        else:
            self._loop.remove_writer(self._sink)
