"""What mpirun starts: it gives a rank its own variables, then becomes the user's command.

Usage: python -m meshctl.worker.mpi_rank FILE PROGRAM [ARG...]
"""

import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

from meshctl import entry


class MpiRankArgs(NamedTuple):
    """The words after these are the program's own, so no field can be added."""

    variables_file: str  # a JSON list, with each rank's variables
    program: str


def main(words: list[str]) -> None:
    arguments = entry.parse(MpiRankArgs, words)
    program_args = words[len(arguments) :]
    variables_by_rank = json.loads(Path(arguments.variables_file).read_bytes())
    os.environ.update(variables_by_rank[int(os.environ["OMPI_COMM_WORLD_RANK"])])
    os.execvp(arguments.program, [arguments.program, *program_args])


if __name__ == "__main__":
    main(sys.argv[1:])
