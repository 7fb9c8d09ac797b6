"""The supervisor, under the name by which the live agents of release 0.1.0 start it."""

import os

from meshctl import variables
from meshctl.supervisor.main import main

if __name__ == "__main__":
    os.environ[variables.AGENT] = "meshctl.agent"  # those agents do not say
    main()
