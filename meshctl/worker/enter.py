"""The first process inside an image. It sets what the image has overridden, and becomes a command.

Usage: python meshctl_start.py meshctl.worker.enter PROGRAM [ARG...]
"""

import json
import os
import signal
import sys
from pathlib import Path

from meshctl import variables
from meshctl.worker import with_boot_folder


def main(argv: list[str]) -> None:
    cwd, env = json.loads(os.environ.pop(variables.INSIDE))
    if holder := os.environ.get(variables.HOLDER):  # which alone has the image's variables
        entries = Path(f"/proc/{holder}/environ").read_bytes().split(b"\0")
        pairs = (each.partition(b"=") for each in entries)
        os.environb.update({name: value for name, _, value in pairs if name})
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ.get('PATH', os.defpath)}"
    os.environ.update(env)
    os.environ.update(with_boot_folder(os.environ))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    try:
        os.chdir(cwd)
        os.execvp(argv[0], argv)
    except OSError as error:
        sys.exit(f"in the image, {error.filename or argv[0]}: {error.strerror}")


if __name__ == "__main__":
    main(sys.argv[1:])
