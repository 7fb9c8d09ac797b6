"""Every way of asking SLURM for GPUs, in the lab, whose nodes have four and confine them."""

import json
import subprocess

import pytest

from meshctl.allocators.slurm import gpus
from tests.site import eventually

# A GPU that the step has gives ENXIO, for want of a driver, and any other EPERM.
OPENABLE = "echo OPENS $MESHCTL_HOST $(cat {}/dev/gpu* 2>&1 | grep -vc 'not permitted')"


@pytest.fixture
def opening(slurm, needs):
    """A `setup` that logs how many GPUs each agent's step can open."""
    needs(slurm.lab.unconfined())
    return [OPENABLE.format(slurm.lab.dir)]


def gpus_of_agents(slurm, name="mesh"):
    """How many each has, which must be as many as it can open."""
    found = {e["host"]: len(e["gpus"]) for e in slurm.events("host_joined", name)}
    for host, count in found.items():
        log = slurm.run_dir(name) / "logs" / f"agent.{host}.log"
        assert f"OPENS {host} {count}\n" in log.read_text()
    return sorted(found.values())


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 0),
        ({"exclusive": True}, 4),
        ({"exclusive": True, "gpus_per_node": 2}, 2),
        ({"exclusive": True, "srun": ["--gres=none"]}, 0),
        ({"gpus_per_node": "fake:3"}, 3),
        ({"gpus_per_task": 2}, 2),
        ({"gpus_per_socket": 1, "sockets_per_node": 2, "cpus_per_task": 2}, 2),
        ({"gres": "gpu:fake:1"}, 1),
    ],
    ids=str,
)
def test_in_a_new_job(slurm, opening, options, count):
    mesh, trainer = {"hosts_per_replica": 2, "procs_per_host": 1}, {"command": "true"}
    slurm.cli("up", slurm.config(slurm=options, mesh=mesh, setup=opening, trainer=trainer))
    assert gpus_of_agents(slurm) == [count, count]


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ("--exclusive", [4, 4]),
        ("--gpus=6", [2, 4]),
        ("--gpus=fake:5", [1, 4]),
        ("--gpus-per-node=2", [2, 2]),
        ("--ntasks-per-node=3 --gpus-per-task=1", [3, 3]),
        ("--ntasks=5 --gpus-per-task=fake:1", [1, 4]),
        ("--gpus-per-socket=2 --sockets-per-node=2 -c2", [4, 4]),
        ("--gres=gpu:3", [3, 3]),
    ],
)
def test_in_an_existing_allocation(slurm, opening, options, counts):
    config = slurm.config(
        slurm={"allocation": "current"},
        mesh={"hosts_per_replica": 2, "procs_per_host": 1},
        setup=opening,
        trainer={"command": "true"},
    )
    slurm.run("salloc", "-N2", *options.split(), slurm.python, "-m", "meshctl", "up", config)
    assert gpus_of_agents(slurm) == counts


def check(slurm, opening, *target):
    return slurm.cli("rdma-check", *target, "--set", f"setup={json.dumps(opening)}")


def test_a_check_of_nodes_takes_their_gpus_unless_others_use_the_nodes(slurm, opening):
    check(slurm, opening, "--nodes", "node[1-2]")
    assert gpus_of_agents(slurm, "rdma-check") == [4, 4]

    slurm.run("salloc", "--no-shell", "-w", "node2")
    told = check(slurm, opening, "--nodes", "node[1-2]").stderr
    assert "leaving the GPUs out, as other jobs use node2" in told
    assert gpus_of_agents(slurm, "rdma-check") == [0, 0]


def test_a_check_of_a_job_shares_the_gpus_that_its_steps_use(slurm, opening):
    slurm.run("sbatch", "-N2", "--gpus=6", "--wrap", "srun sh -c 'touch started; sleep 1000'")
    eventually((slurm.folder / "started").exists, "the job's own step")
    check(slurm, opening, "--job", *slurm.jobs())
    assert gpus_of_agents(slurm, "rdma-check") == [2, 4]


@pytest.mark.parametrize(
    ("gres", "count"),
    [
        ("", ""),
        ("gpu:8(IDX:0-7)", "8"),
        ("gpu:2(IDX:0,2)", "2"),
        ("gpu:2080:3(IDX:0-1,3)", "3"),
        ("gpu:(null):4(IDX:0-3)", "4"),
        ("nic:2(IDX:0-1),gpu:a100:1(IDX:0),gpu:1g.5gb:2(IDX:4,6)", "3"),
        ("vgpu:4(IDX:0-3),shard:gpu:2(0/4,2/4)", ""),
    ],
)
def test_the_forms_that_the_lab_lacks(gres, count):
    scontrol = f"""scontrol() {{
        [[ $2 == hostnames ]] && echo "$3" || echo '     Nodes=a CPU_IDs=0-7 Mem=0 GRES={gres}'
    }}"""
    script = f'{scontrol}\ndeclare -A gpus=()\n{gpus.counting_in("7", ())}echo "${{gpus[a]}}"'
    assert subprocess.check_output(["bash", "-c", script], text=True) == f"{count}\n"
