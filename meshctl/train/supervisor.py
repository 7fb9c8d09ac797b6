"""The supervisor, under the name by which the agents of release 0.1.0 start it."""

import runpy

if __name__ == "__main__":
    runpy.run_module("meshctl.supervisor.main", run_name="__main__")
