"""Calls the function given to `meshctl.up`. Usage: python -m meshctl.worker.call FILE"""

import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    search_path, function = pickle.loads(Path(sys.argv[1]).read_bytes())
    sys.path[:0] = [entry for entry in search_path if entry not in sys.path]
    pickle.loads(function)()
