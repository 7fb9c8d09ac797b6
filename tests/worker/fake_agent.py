"""The receiving end of `meshctl.worker.reports`."""

import json
import secrets
import socket
import threading

from meshctl import variables
from tests.site import eventually

CHECKED_ADDRESS = "127.0.0.7"  # on loopback, and not what any host name resolves to


class FakeAgent:
    """Collects the reports of the processes that are given `env`."""

    def __init__(self):
        name = f"meshctl-test-{secrets.token_hex(8)}"
        self.address = CHECKED_ADDRESS
        self.env = {variables.REPORT: f"{name}:token", variables.ADDRESS: self.address}
        self._reports = []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(f"\0{name}")
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        while message := self._socket.recv(1 << 16):
            self._reports.append(json.loads(message)[1:])

    def heard(self, kind):
        return [values for found, *values in list(self._reports) if found == kind]

    def wait_for(self, kind):
        return eventually(lambda: self.heard(kind), f"a {kind} report")[0]

    def close(self):
        """Returns once all that was sent has been heard."""
        if self._reader.is_alive():
            self._socket.sendto(b"", self._socket.getsockname())
            self._reader.join()
            self._socket.close()
