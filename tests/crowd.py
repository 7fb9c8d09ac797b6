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
    # The first host is an ordinary one. Of the others, one in so many runs its neighbours' agents.
    script = (
        f"n=${{MESHCTL_HOST#local}}; ((n % {per_process} == 1 || n == 0)) || exit 0\n"
        f"left=$(({agents} - n)); ((n == 0)) || {{ until [ -e epochs/1 ]; do sleep 0.05; done\n"
        f"MESHCTL_RUN_DIR=$PWD exec {sys.executable} {PROGRAMS / 'many_agents.py'} $n "
        f"$((left < {per_process} ? left : {per_process})); }}\n"
    )
    ordinary = provision.host_script
    with (
        mock.patch.dict("os.environ", site.env),
        mock.patch.object(provision, "host_script", lambda *given: script + ordinary(*given)),
    ):
        plan = with_groups(load({"name": "mesh", **config}), {"all": agents})
        with Run(submit(plan, detach=False)) as run:
            run.state()
            yield run
