"""The logs of our own processes, as an administrator meets them."""

import re

from tests.site import eventually

TIMED = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z (DEBUG|INFO|WARNING|ERROR) "


def system_logs(site):
    return re.findall(r"(?m)^\[(.*?)\] (.*)", site.cli("logs", "--system", "--no-fold").stdout)


def test_each_process_has_a_log_with_times_and_more_on_request(local):
    config = local.config(trainer={"command": "sleep 1"})
    quiet = local.cli("up", config)
    lines = system_logs(local)
    assert {"client", "guard", "agent local0", "supervisor local0"} <= dict(lines).keys()
    assert {re.match(TIMED, line)[1] for _, line in lines} == {"INFO"}
    assert not re.search(TIMED, quiet.stderr)

    verbose = local.cli("up", config, env={"MESHCTL_LOG": "debug"})
    assert "agent local0" in {label for label, line in system_logs(local) if " DEBUG " in line}
    assert re.search(TIMED, verbose.stderr)
    assert "use debug or info" in local.cli("ls", env={"MESHCTL_LOG": "all"}, status=2).stderr


def test_an_agents_death_is_logged(local):
    local.cli("up", local.config(mesh={"hosts_per_replica": 2}))
    local.cli("inject", "mesh", "kill-agent", "--host", "local1")
    log = local.run_dir() / "logs" / "agent.local1.log"
    eventually(lambda: "the agent was killed by SIGKILL" in log.read_text())


def test_a_run_folder_without_hard_links_says_so(local):
    (local.folder / "site").mkdir()
    local.write(
        "site/sitecustomize.py",
        "import os\ndef link(*_): raise OSError(95, 'Operation not supported')\nos.link = link\n",
    )
    config = local.config(recovery={"start_timeout": 2})
    said = local.cli("up", config, env={"PYTHONPATH": local.folder / "site"}, status=3).stderr
    assert "no supervisor came up" in said
    assert "needs hard links" in said


def test_a_supervisor_that_is_killed_at_every_start_is_given_up(local):
    (local.folder / "site").mkdir()
    local.write(
        "site/sitecustomize.py",
        "import os, sys\nif 'meshctl.supervisor' in sys.orig_argv: os.kill(os.getpid(), 9)\n",
    )
    done = local.cli("up", local.config(), env={"PYTHONPATH": local.folder / "site"}, status=3)
    assert "supervisor was killed by SIGKILL" in done.stderr
    assert len(list(local.run_dir().glob("epochs/*"))) == 3
