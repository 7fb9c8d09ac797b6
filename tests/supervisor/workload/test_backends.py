import shutil
from pathlib import Path

import pytest

from meshctl import ConfigError
from meshctl.check.backend import Capabilities, choose, odd_ones_out

CPU = Capabilities({"gloo": ["cpu", "cuda"]}, 0, False)
GPU = Capabilities({"gloo": ["cpu", "cuda"], "nccl": ["cuda"], "mpi": ["cpu"]}, 8, True)

MPI_COMMAND = [
    "python",
    "-c",
    "import os, socket; from mpi4py.MPI import COMM_WORLD as w; print("
    "f\"rank {w.rank}={os.environ['RANK']} on {socket.gethostname()} sum {w.allreduce(w.rank)}\")",
]


def mpi_environment(site, needs):
    """Variables that let the site's Python import the distribution's mpi4py."""
    package = Path("/usr/lib/python3/dist-packages/mpi4py")
    needs(not (package.exists() and shutil.which("mpirun")) and "no openmpi-bin and python3-mpi4py")
    (site.folder / "lib").mkdir()
    (site.folder / "lib" / "mpi4py").symlink_to(package)
    return {"PYTHONPATH": f"{site.folder / 'lib'}:{site.env.get('PYTHONPATH', '')}".rstrip(":")}


def pick(wanted, *hosts, procs=8, shared=False):
    named = {f"h{i}": host for i, host in enumerate(hosts)}
    return choose(wanted, named, dict.fromkeys(named, procs), shared_gpus=shared)


def test_auto_takes_nccl_only_if_every_worker_has_a_gpu_of_its_own():
    assert pick("auto", GPU, GPU)[0] == "nccl"
    assert pick("auto", GPU, CPU) == ("gloo", "there is no torch with nccl on h1")
    assert pick("auto", GPU, procs=9)[0] == "gloo"
    assert pick("auto", GPU, shared=True)[0] == "gloo"


def test_a_host_that_alone_lacks_nccl_is_given_up_and_moves_no_run_to_gloo():
    def odd(*hosts):
        named = {f"h{i}": host for i, host in enumerate(hosts)}
        return odd_ones_out(named, dict.fromkeys(named, 8))

    blind = Capabilities(GPU.backends, 0, False)
    assert odd(GPU, blind, GPU) == {
        "h1": "not every worker has a GPU of its own, unlike on the other hosts"
    }
    assert list(odd(CPU, GPU)) == ["h0"]
    assert odd(GPU, GPU) == odd(CPU, blind) == odd(CPU, CPU, GPU) == {}


def test_mpi_takes_only_the_devices_that_its_library_does():
    assert pick("mpi", GPU) == ("mpi", "it takes cpu tensors")
    with pytest.raises(ConfigError, match=r"there is no mpirun on h1; these would work: gloo$"):
        pick("mpi", GPU, CPU)


@pytest.mark.slow
def test_an_impossible_backend_is_refused_before_any_worker_starts(local):
    config = local.config(trainer={"command": "touch started", "backend": "ucc"})
    assert "no torch with ucc on local0" in local.cli("up", config, status=2).stderr
    assert not (local.folder / "started").exists()


@pytest.mark.slow
def test_each_replica_runs_under_mpirun(local, needs):
    mesh = {"replicas": 2, "procs_per_host": 3}
    config = local.config(mesh=mesh, trainer={"command": MPI_COMMAND, "backend": "mpi"})
    output = local.cli("up", config, env=mpi_environment(local, needs)).stdout
    assert [output.count(f"rank {rank}={rank} on") for rank in range(3)] == [2, 2, 2]
    assert output.count("sum 3") == 6
    local.assert_nothing_left()
