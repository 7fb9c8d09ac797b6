"""Whole programs on the Python API: on this machine, and in the SLURM lab."""

import os
import re
import shutil
import signal

import pytest

import meshctl
from tests.site import PROGRAMS, ROOT, eventually, named, supervisor_on

HOLD = """
import sys, meshctl
options = dict(arg.split("=") for arg in sys.argv[3:])
job = getattr(meshctl, sys.argv[1])({"a": 2}, name="held", **options)
job.apply(detach=sys.argv[2] == "detach")
job.state().a.spawn_procs()
print("ready", flush=True)
if sys.argv[2] == "hold":
    __import__("signal").pause()
"""


@pytest.fixture(params=[pytest.param("local", marks=pytest.mark.slow), "slurm"])
def site(request):
    return request.getfixturevalue(request.param)


def job_class(site):
    return "SlurmJob" if site.defaults else "LocalJob"


def run_program(site, path):
    shutil.copy(path, site.folder)
    output = site.run(site.python, path.name, *["slurm"] * bool(site.defaults)).stdout
    site.assert_nothing_left()
    return output


def test_the_opening_example(site):
    lines = run_program(site, PROGRAMS / "contract.py").splitlines()
    assert lines == ["pass", str(list(range(3, 19))), "4", "[0 1 2]"]


def test_the_actor_example(site):
    assert "[100, 110, 120, 130]" in run_program(site, ROOT / "examples" / "actors.py")


def test_the_torchft_example(site):
    example = ROOT / "examples" / "torchft_replicas.py"
    output = run_program(site, example)
    assert re.search(r"replica 1 failed: process \d+ on \w+ was killed by SIGKILL", output)
    finished = sorted(
        re.findall(r"replica (\d) finished on attempt (\d): weights sum to (.*)", output)
    )
    assert [(replica, attempt) for replica, attempt, _ in finished] == [("0", "0"), ("1", "1")]
    assert finished[0][2] == finished[1][2]
    assert len(example.read_text().splitlines()) < 80


@pytest.mark.long
@pytest.mark.slow
def test_the_rl_example(local):
    output = run_program(local, ROOT / "examples" / "rl_weight_sync.py")
    rewards = re.findall(r"reward (.*)", output)
    assert float(rewards[0]) < 0.3 < 0.5 < float(rewards[-1])


@pytest.mark.long
def test_the_rl_example_learns_through_a_killed_generator_and_a_lost_host(slurm):
    shutil.copy(ROOT / "examples" / "rl_weight_sync.py", slurm.folder)
    script = slurm.start(slurm.python, "rl_weight_sync.py", "slurm", 5000)

    def next_line(pattern):
        for line in script.stdout:
            print(line, end="")
            if found := re.search(pattern, line):
                return found
        raise AssertionError(script.stderr.read())

    def reward_of_all_four(above):
        while (reward := float(next_line(r"generators 4  reward (.*)")[1])) <= above:
            pass
        return reward

    victim = next_line(r"generators on \w+, (\w+)")[1]
    first = reward_of_all_four(0)
    servers = slurm.processes("actors.server")
    next(each for each in servers if each.environ()["MESHCTL_HOST"] == victim).kill()
    next_line(f"started again on {victim}")
    second = reward_of_all_four(first + 0.02)
    slurm.lab.power_off(victim)
    try:
        next_line("generators 2 ")
        assert next_line(r"started again on (\w+)")[1] != victim
        assert reward_of_all_four(second + 0.02) > 0.3
    finally:
        slurm.lab.mend()


def test_killing_the_script_releases_its_hosts(site):
    script = site.start(site.python, "-c", HOLD, job_class(site), "hold")
    assert script.stdout.readline() == "ready\n"
    (owner,) = named("python", site.processes(f"-c {HOLD}"))
    owner.kill()
    site.assert_nothing_left()


def test_a_detached_job_is_attached_from_another_process(site):
    site.run(site.python, "-c", HOLD, job_class(site), "detach")
    eventually(lambda: not named("meshctl-actor", site.processes()))
    code = "import meshctl\nwith meshctl.attach('held') as run: print(run.state().a.spawn_procs())"
    assert site.run(site.python, "-c", code).stdout.startswith("ProcMesh(hosts=2 on ")
    site.assert_nothing_left()


def test_two_users_and_two_jobs_of_one_share_the_same_hosts(slurm):
    root = slurm.lab.site()
    root.options = ["--root"]
    owners = [slurm, slurm, root]
    try:
        scripts = [
            s.start(s.python, "-c", HOLD, "SlurmJob", "hold", "nodelist=node[1-2]") for s in owners
        ]
        assert [script.stdout.readline() for script in scripts] == ["ready\n"] * 3
        rows = slurm.run("squeue", "-ho", "%u %N").stdout.splitlines()
        assert sorted(rows) == ["lab node[1-2]", "lab node[1-2]", "root node[1-2]"]
        slurm.cli("exec", root.run_dir("held"), "--", "true", status=2)
    finally:
        root.close()


def test_a_request_outlives_the_supervisor_that_it_was_meant_for(local):
    with meshctl.LocalJob({"a": 1}, spares=1, recovery={"host_timeout": 2}) as job:
        os.kill(meshctl.attach().status().supervisor.pid, signal.SIGKILL)
        assert job.rdma_check().verdict == "pass"
    assert len(local.events("supervisor_started", name="job")) == 2


@pytest.mark.parametrize("node", ["node1", "node2"], ids=["a worker's", "the supervisor's"])
def test_a_dead_host_fails_its_calls_and_a_spare_takes_its_place(slurm, node):
    code = """
import sys, time, meshctl
class A(meshctl.Actor):
    @meshctl.endpoint
    def nap(self, seconds): time.sleep(seconds)
setup = [sys.argv[1]]
with meshctl.SlurmJob({"a": 2}, spares=1, setup=setup, recovery={"host_timeout": 4}) as job:
    hosts = job.state().a
    actors = hosts.spawn_procs().spawn("a", A)
    call = actors.slice(hosts=1).nap.call_one(1000)
    print(hosts.names[1], flush=True)
    try:
        call.get(timeout=30)
    except meshctl.SupervisionError as error:
        print(error)
    actors.slice(hosts=0).nap.call_one(0).get()
    print(job.replace(hosts.names[1]), job.state().a.names)
"""
    script = slurm.start(slurm.python, "-c", code, *supervisor_on(node))
    slurm.lab.power_off(script.stdout.readline().strip())
    gone, replaced = script.stdout.readline(), script.stdout.readline()
    slurm.lab.mend()
    assert "its host has stopped answering" in gone
    assert replaced == "node3 ['node1', 'node3']\n", script.communicate(timeout=100)[1]
    assert script.wait(100) == 0


@pytest.mark.slow
def test_monarch_runs_on_our_hosts(local):
    local.write(
        "guest.py",
        """
import os, meshctl
from monarch.actor import Actor, endpoint

class Where(Actor):
    @endpoint
    def host(self): return os.environ["MESHCTL_HOST"]

with meshctl.LocalJob({"a": 2}) as job:
    actors = job.state().a.to_monarch().spawn_procs(per_host={"gpus": 1}).spawn("w", Where)
    print("HOSTS", list(actors.host.call().get(timeout=100).values()), flush=True)
    os._exit(0)  # so that it is the lease that ends Monarch's workers
""",
    )
    assert "HOSTS ['local0', 'local1']" in local.run(local.python, "guest.py").stdout
    local.assert_nothing_left()
