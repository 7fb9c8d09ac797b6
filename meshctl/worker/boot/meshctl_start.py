"""Runs one of meshctl's modules in an interpreter that need not have meshctl installed.

Usage: python meshctl_start.py MODULE [ARG...]

Any Python 3 must be able to read this folder, which is no package: workers have it on PYTHONPATH.
"""

import os
import sys

OLDEST = (3, 10)
HERE = os.path.dirname(os.path.abspath(__file__))


def load_package() -> bool:
    """Make `meshctl` the package that this file is in. False if the interpreter is too old."""
    sys.path[:] = [folder for folder in sys.path if folder != HERE]
    if sys.version_info < OLDEST:
        return False
    if "meshctl" not in sys.modules:
        import importlib.util

        package = os.path.dirname(os.path.dirname(HERE))
        spec = importlib.util.spec_from_file_location("meshctl", package + "/__init__.py")
        assert spec and spec.loader
        sys.modules["meshctl"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return True


if __name__ == "__main__":
    del sys.argv[0]
    if load_package():
        import runpy

        runpy.run_module(sys.argv[0], run_name="__main__")
    elif sys.argv[0] == "meshctl.worker.shim":  # the script runs all the same, unwatched
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
    else:
        sys.exit("meshctl needs Python 3.10 or later, and " + sys.executable + " is older")
