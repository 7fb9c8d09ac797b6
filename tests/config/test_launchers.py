import shlex

import pytest

from meshctl import ConfigError
from meshctl.config.load import load


def plan(command, **mesh):
    return load({"mesh": {"hosts_per_replica": 2, **mesh}, "trainer": {"command": command}})


@pytest.mark.parametrize(
    ("command", "left", "procs"),
    [
        ("torchrun --nnodes=1:4 --nproc 8 --tee 3 a.py --nnodes 9", "python a.py --nnodes 9", 8),
        ("/env/bin/torchrun --nproc-per-node gpu -m a.b", "/env/bin/python -m a.b", None),
        ("python3 -u -m torch.distributed.run --no_python ./a", "./a", 1),
        (
            "torchrun --nnodes {nodes} --nproc {procs_per_host} --master_port {master_port} a.py",
            "python a.py",
            None,
        ),
        ("accelerate launch --fp16 --main_process_ip a --num_processes 8 -m a", None, 4),
        ("python a.py torchrun", None, None),
    ],
)
def test_a_launcher_gives_way_to_the_mesh(command, left, procs):
    config = plan(command).config
    assert (shlex.join(config.trainer.command), config.mesh.procs_per_host) == (
        left or command,
        procs,
    )


@pytest.mark.parametrize(
    ("command", "fix"),
    [
        ("srun -l --gres gpu:8 torchrun --nproc 4 a.py -x", "use `python a.py -x`"),
        ("deepspeed --num_gpus 4 --module a --deepspeed", "use `python -m a --deepspeed`"),
        ("mpirun -np 8 python a.py", "trainer.backend: mpi"),
        ("torchrun --nnodes 4 a.py", "told of 4 nodes, but a replica has 2 hosts"),
        ("torchrun --nproc_per_node 8 a.py", "mesh.procs_per_host is 4"),
        ("bash -c 'cd /; X=1 srun python a.py'", "make that line `python a.py`"),
        ("bash -c 'export PYTHONPATH=.; torchrun a.py'", r"add :\$PYTHONPATH"),
    ],
)
def test_separate_worlds_are_refused_with_the_right_command(command, fix):
    with pytest.raises(ConfigError, match=fix):
        plan(command, procs_per_host=4)


def test_on_one_host_a_launcher_may_start_the_workers_itself():
    assert plan("deepspeed a.py", hosts_per_replica=1).config.mesh.procs_per_host == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        "python -m torch.distributed.run --nproc-per-node 3",
        "./deepspeed",
        "env -u PYTHONPATH torchrun",
    ],
)
def test_a_launcher_that_only_a_worker_can_see_ends_the_run_at_once(local, launcher):
    local.write("deepspeed", "#!/usr/bin/env python\nprint('LAUNCHED')").chmod(0o755)
    local.write("run.sh", f"if true; then\n  {launcher} a.py --lr 1\nfi")
    config = local.config(mesh={"hosts_per_replica": 2}, trainer={"command": "sh run.sh"})
    done = local.cli("up", config, status=2)
    assert "make that line `" in done.stderr.partition("cause:")[2]
    assert "python a.py --lr 1`" in done.stderr
    assert ("LAUNCHED" in done.stdout, len(local.events("replica_starting"))) == (False, 1)


def test_a_wrappers_own_flags_are_not_taken_for_the_shells(tmp_path):
    (tmp_path / "train.sh").write_text("srun python train.py\n")
    trainer = {"command": "bash train.sh -c hyper.yaml", "workdir": str(tmp_path)}
    with pytest.raises(ConfigError, match="srun"):
        load({"mesh": {"hosts_per_replica": 2}, "trainer": trainer})
