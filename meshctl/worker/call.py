"""Calls the function given to `meshctl.up`. Usage: python -m meshctl.worker.call FILE"""

import pickle
import sys
from pathlib import Path
from typing import NamedTuple

from meshctl import entry


class CallArgs(NamedTuple):
    file: str  # a pickle of the caller's sys.path and the pickled function


def main(arguments: CallArgs) -> None:
    search_path, pickled_function = pickle.loads(Path(arguments.file).read_bytes())
    # Unpickling the function imports its modules, so the caller's path must be there first.
    sys.path[:0] = [folder for folder in search_path if folder not in sys.path]
    function = pickle.loads(pickled_function)
    function()


if __name__ == "__main__":
    main(entry.parse(CallArgs, sys.argv[1:]))
