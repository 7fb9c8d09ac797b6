"""The fork server, started with the words and spoken to as an agent of any release does."""

import json
import os
import re
import socket

import psutil

from meshctl import entry

SCRIPT = """
import logging, threading
handlers = [type(handler()).__name__ for handler in logging._handlerList]
print(threading.active_count(), logging.getLogger("meshctl").level, "StreamHandler" in handlers)
"""


def test_it_logs_without_a_thread_and_leaves_a_worker_nothing(local):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            words = [theirs.fileno(), "this,no_such_module", ""]  # importing `this` prints
            command = entry.command("meshctl.worker.forkserver", words)
            server = local.start(*command, pass_fds=[theirs.fileno()], env={"PYTHONUNBUFFERED": ""})
        assert ours.recv(64) == b"ready"
        assert psutil.Process(server.pid).num_threads() == 1

        source, output = os.pipe()
        request = {"args": ["-c", SCRIPT], "cwd": "/", "env": {}}
        socket.send_fds(ours, [json.dumps(request).encode()], [output])
        os.close(output)
        assert ours.recv(64).isdigit()
        with os.fdopen(source) as printed:
            assert printed.read() == "1 0 False\n"

    _, log = server.communicate(timeout=30)
    messages = re.findall(r"(?m)^\d{4}-\S+Z (\w+) meshctl.worker.forkserver: (\w+ \w+)", log)
    assert messages == [
        ("INFO", "starting as"),
        ("INFO", "preloaded this"),
        ("WARNING", "could not"),
        ("INFO", "ready after"),
    ]
    assert "preload no_such_module: No module named" in log
