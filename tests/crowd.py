"""A mesh of more real agents than this machine has room for as processes."""

import contextlib
import sys
from unittest import mock

from meshctl import provision
from meshctl.client.run import Run
from meshctl.client.submission import submit
from meshctl.config.load import load, with_groups
from tests.site import PROGRAMS


@contextlib.contextmanager
def crowd(site, agents, per_process, **config):
    # The first host and the last are ordinary. Of the others, one in so many runs its neighbours.
    # They start in their order, so the first gets the supervisor.
    script = f"""
        n=${{MESHCTL_HOST#local}}
        left=$(({agents} - 1 - n))
        ((n == 0 || left == 0 || n % {per_process} == 1)) || exit 0
        until ((n == 0)) || [ -e epochs/1 -a -e hosts/$MESHCTL_JOB.local$((n - 1)).json ]; do
            sleep 0.25
        done
        if ((n > 0 && left > 0)); then
            MESHCTL_RUN_DIR=$PWD exec {sys.executable} {PROGRAMS / "many_agents.py"} $n \\
                $((left < {per_process} ? left : {per_process}))
        fi
    """
    ordinary = provision.host_script
    with (
        mock.patch.dict("os.environ", site.env),
        mock.patch.object(provision, "host_script", lambda *given: script + ordinary(*given)),
    ):
        plan = with_groups(load({"name": "mesh", **config}), {"all": agents})
        with Run(submit(plan, detach=False)) as run:
            run.state()
            yield run
