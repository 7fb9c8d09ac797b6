"""What mpirun starts: it gives a rank its own variables, then becomes the user's command.

Usage: python -m meshctl.worker.mpi_rank FILE COMMAND...
"""

import json
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    ranks = json.loads(Path(sys.argv[1]).read_bytes())
    os.environ.update(ranks[int(os.environ["OMPI_COMM_WORLD_RANK"])])
    os.execvp(sys.argv[2], sys.argv[2:])
