"""The commands, with hosts on this machine."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.site import Training, eventually

TORCHRUN = {
    "RANK": "3",
    "LOCAL_RANK": "1",
    "GROUP_RANK": "1",
    "ROLE_RANK": "3",
    "ROLE_NAME": "default",
    "WORLD_SIZE": "4",
    "LOCAL_WORLD_SIZE": "2",
    "GROUP_WORLD_SIZE": "2",
    "ROLE_WORLD_SIZE": "4",
    "MASTER_ADDR": "127.0.0.1",
    "TORCHELASTIC_RESTART_COUNT": "0",
    "TORCHELASTIC_MAX_RESTARTS": "10",
    "TORCHELASTIC_USE_AGENT_STORE": "True",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
}


def test_workers_get_torchruns_variables_and_the_users_win(local):
    mesh = {"replicas": 2, "hosts_per_replica": 2, "procs_per_host": 2}
    env = {
        "MINE": "{replica}/{replicas} {run_dir} {other}",
        "GLOO_SOCKET_IFNAME": "eth9",
        "KEY": "hunter2",
    }
    done = local.cli("up", local.config(mesh=mesh, trainer={"command": "env", "env": env}))

    def variables(label):
        lines = [
            line.removeprefix(label) for line in done.stdout.splitlines() if line.startswith(label)
        ]
        return dict(line.partition("=")[::2] for line in lines)

    first, last = variables("[replica 0 rank 0] "), variables("[replica 1 rank 3] ")
    assert TORCHRUN.items() <= last.items()
    assert (last["REPLICA_GROUP_ID"], last["NUM_REPLICA_GROUPS"]) == ("1", "2")
    assert last["TORCHFT_LIGHTHOUSE"].startswith("http://127.0.0.1:")
    assert first["MASTER_PORT"] != last["MASTER_PORT"]
    assert last["MINE"] == f"1/2 {local.run_dir()} {{other}}"
    assert (last["NCCL_SOCKET_IFNAME"], last["GLOO_SOCKET_IFNAME"]) == ("=lo", "eth9")
    assert "GLOO_SOCKET_IFNAME=eth9 leaves out lo" in done.stderr
    assert "hunter2" not in (local.run_dir() / "events.jsonl").read_text()
    assert "\x1b" not in done.stderr
    local.assert_nothing_left()


def test_a_ready_mesh_from_up_to_prune(local):
    assert local.cli("up", local.config(mesh={"replicas": 2, "spares": 1})).stdout == "mesh\n"
    status = local.status()
    assert (status["version"], status["state"], status["lighthouse"]) == (1, "ready", None)
    assert [host["role"] for host in status["hosts"]] == ["replica_0", "replica_1", "spare"]

    script = "test $MESHCTL_HOST = local1 && exit 9; echo same"
    output = local.cli("exec", "mesh", "--", "sh", "-c", script, status=9).stdout
    assert output == "--- local[0,2]\nsame\n--- local1 (exit 9)\n"
    assert local.cli("exec", "mesh", "--replica", "1", "--", "true").stdout == "--- local1\n"
    assert "No such file" in local.cli("exec", "mesh", "--", "nosuch", status=127).stderr
    local.cli("exec", "mesh", "--timeout", "50ms", "--", "sleep", "1000", status=124)

    report = local.json("rdma-check", "--run", "mesh", "--full", "--html", "check.html")
    assert (report["verdict"], report["transport"], len(report["links"])) == ("pass", "tcp", 6)
    assert (local.folder / "check.html").read_text().count("<title>local") == 6

    assert local.cli("prune", "--older-than", "0").stdout == ""
    local.cli("down", "mesh")
    local.assert_nothing_left()
    assert [run["state"] for run in local.json("ls")["runs"]] == ["stopped"]
    assert "had already stopped" in local.cli("down", "mesh").stderr
    assert "has ended" in local.cli("exec", "mesh", "--", "true", status=1).stderr
    assert local.cli("prune").stdout == ""
    local.cli("prune", "--older-than", "0")
    assert local.json("ls")["runs"] == []


def test_logs_fold_and_filter_and_attach_replays_an_ended_run(local):
    command = "sh -c 'echo hello; echo from $RANK; echo again; echo again; printf bye'"
    local.cli(
        "up",
        local.config(mesh={"replicas": 2, "procs_per_host": 2}, trainer={"command": command}),
        "-d",
    )
    assert "from 1" in local.cli("logs", "-f").stdout
    lines = local.cli("logs").stdout.splitlines()
    assert [lines[0], *sorted(lines[1:3]), *lines[3:]] == [
        "[replica 0-1 rank 0-1] hello",
        "[replica 0-1 rank 0] from 0",
        "[replica 0-1 rank 1] from 1",
        "[replica 0-1 rank 0-1] again (x2)",
        "[replica 0-1 rank 0-1] bye",
    ]
    one = local.cli("logs", "mesh", "--host", "local1", "--rank", "1", "--no-fold").stdout
    assert one.count("[replica 1 rank 1]") == len(one.splitlines()) == 5
    assert "mesh succeeded" in local.cli("attach").stderr
    assert "replica 1 finished" in local.cli("events").stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_up_leaves_nothing(local, number):
    up = local.start_cli("up", local.config(trainer={"command": "sleep 1000"}))
    local.wait_event("replica_started")
    up.send_signal(number)
    assert up.wait(60) == (-number if number == signal.SIGKILL else 130)
    local.assert_nothing_left()
    assert local.status()["state"] == "stopped"


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["up", "missing.yaml"], 2, "`meshctl init` writes one"),
        (["up", "mesh.yaml", "--set", "rdma.mode=require"], 4, "RDMA is required"),
        (["up", "mesh.yaml", "--", "no-such-program"], 1, "no-such-program: No such file"),
        (["up", "mesh.yaml", "--", "python", "missing.py"], 1, "No such file"),
        (["up", "mesh.yaml", "--set", "setup=false"], 3, "setup command 1 failed"),
        (["up", "mesh.yaml", "--set", "setup=exit 7"], 3, "local0 exited with status 7 before"),
        (["status", "nosuch"], 2, "no runs"),
        (["rdma-check", "mesh.yaml", "--job", "1"], 2, "only one of"),
        (["rdma-check", "--run", ""], 2, "'--run': it is empty"),
        (["exec", "mesh", "--host", ",", "--", "true"], 2, "'--host': it is empty"),
        (["hosts", "--clear", ""], 2, "it is empty"),
        (["devices", "--sysfs", "nowhere"], 2, "not a folder"),
        (["init"], 2, "not overwriting mesh.yaml"),
    ],
)
def test_failures_have_their_status_and_their_cause(local, args, status, message):
    local.config()
    assert message in local.cli(*args, status=status).stderr
    local.assert_nothing_left()


def test_a_lost_agent_is_replaced_by_the_spare_and_the_spare_by_a_new_host(local):
    config = local.config(
        mesh={"spares": 1}, trainer={"command": "sleep 1000"}, recovery={"host_timeout": 4}
    )
    local.cli("up", config, "--detach")
    local.wait_event("replica_started")
    local.cli("inject", "mesh", "kill-agent", "--host", "local0")
    local.wait_event("replica_started", 2)
    local.wait_event("host_joined", host="local2")
    assert [host["role"] for host in local.status()["hosts"]] == ["lost", "replica_0", "spare"]
    local.cli("down", "mesh")
    local.assert_nothing_left()


def test_a_flood_of_output_costs_no_memory(local):
    flood = "sh -c 'head -c 300M /dev/zero; touch flooded; sleep 1000'"
    up = local.start_cli("up", local.config(trainer={"command": flood}), stdout=subprocess.DEVNULL)
    eventually((local.folder / "flooded").exists)
    for pid in (up.pid, local.status()["hosts"][0]["agent_pid"]):
        peak = next(line for line in open(f"/proc/{pid}/status") if "VmHWM" in line)  # noqa: PTH123, SIM115
        assert int(peak.split()[1]) < 100 << 10
    local.cli("down", "mesh")
    local.cli("prune", "--older-than", "0")


@pytest.mark.slow
def test_a_full_disk_does_not_end_training(local, needs):
    needs(os.geteuid() != 0 and "mounting a small disk needs root")
    local.home.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", local.home], check=True)
    try:
        training = Training(local)
        up = local.start_cli("up", training.config)
        training.wait_full_strength()
        subprocess.run(["cp", "/dev/zero", local.home / "filler"], capture_output=True)
        for _ in range(8):  # more than the journal's last page can take
            psutil.Process(training.commits(1)[-1]["pid"]).kill()
            training.wait_full_strength()
        (local.home / "filler").unlink()
        local.wait_event("replica_failed", 8)
        training.finish()
        assert up.wait(30) == 130
    finally:
        local.close()
        subprocess.run(["umount", "--lazy", local.home], check=True)


def test_help_has_examples_and_loads_nothing_heavy(local):
    from meshctl.cli import cli

    assert all("Examples:" in command.epilog for command in cli.commands.values())
    code = (
        "import sys, meshctl.cli; print(*{'asyncio', 'msgspec', 'rich', 'yaml'} & set(sys.modules))"
    )
    assert local.run(local.python, "-c", code).stdout == "\n"


def test_run_names_complete(local):
    (local.home / "runs" / "llama").mkdir(parents=True)
    env = {"_MESHCTL_COMPLETE": "bash_complete", "COMP_WORDS": "meshctl down ll", "COMP_CWORD": "2"}
    assert local.cli(env=env).stdout == "plain,llama\n"


def test_a_host_that_the_scheduler_takes_back_gives_its_workers_time_to_save(local):
    trainer = {"command": ["sh", "-c", "trap '' TERM; touch ready; sleep 600"]}
    mesh, recovery = {"hosts_per_replica": 2}, {"checkpoint_time": 77}
    local.cli("up", local.config(mesh=mesh, trainer=trainer, recovery=recovery), "--detach")
    eventually((local.folder / "ready").exists)
    local.wait_event("replica_started")
    supervisor = local.status()["supervisor"]["host"]
    (agent,) = (each for each in local.events("host_joined") if each["host"] != supervisor)

    os.kill(agent["agent_pid"], signal.SIGTERM)

    assert local.wait_event("host_lost")["kind"] == "reclaimed"
    assert local.wait_event("replica_stopping")["grace"] == 77


@pytest.mark.slow
def test_two_live_runs_of_one_name_fit_a_narrow_terminal_and_neither_is_forgotten(local):
    for _ in range(2):
        local.cli("up", local.config(trainer={"command": "sleep 1000"}), "--detach")
    older, _ = (run["id"] for run in local.json("ls")["runs"])

    narrow = {"COLUMNS": "80", "TTY_COMPATIBLE": "1", "TERM": "dumb"}
    _, first, command, *rest = local.cli("ls", env=narrow).stdout.splitlines()
    assert (first.split()[-1], command.strip(), len(rest)) == (older, "sleep 1000", 2)

    assert f"goes on: meshctl down {older}" in local.cli("down", "mesh").stderr
    assert "goes on" not in local.cli("down", older).stderr
    local.assert_nothing_left()
