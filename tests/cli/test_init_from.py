"""`meshctl init --from`, on sbatch scripts of the usual kinds."""

import subprocess
from pathlib import Path

import pytest

from meshctl.cli import conversion
from meshctl.config import load, sbatch_script

TORCHRUN = """\
#!/bin/bash
#SBATCH -J "my run" -N2 -p gpu   # it's the big one
#SBATCH --time 12:00:00 --gres=gpu:4 --exclusive
##SBATCH --qos=debug
#SBATCH --out=logs/%j.out --signal=B:USR1@90 --site-option=7

module load cuda
#SBATCH --account=late
nodes=( $(scontrol show hostnames "$SLURM_JOB_NODELIST") )
first=${nodes[0]}
head_node_ip=$(srun -N1 -w "$first" hostname --ip-address)
echo "Head: $head_node_ip"
export MASTER_PORT=29500
export NCCL_DEBUG=INFO  # for now
trap 'scontrol requeue $SLURM_JOB_ID' USR1
LR=3e-4
srun --network=disable_rdzv_get -l torchrun --nnodes $SLURM_NNODES \\
    --nproc_per_node=$SLURM_GPUS_ON_NODE --rdzv_endpoint $head_node_ip:$MASTER_PORT \\
    train.py --lr $LR --note "a b" 2>&1 | tee out.log &
wait
python report.py
"""


@pytest.fixture
def convert(local):
    def convert(script):
        Path("job.sh").write_text(script)
        notes = conversion.write(Path("job.sh"), Path("mesh.yaml"))
        return load.load("mesh.yaml").config, "\n".join(notes)

    return convert


def test_a_torchrun_script(local):
    Path("job.sh").write_text(TORCHRUN)
    said = local.cli("init", "out", "--from", "job.sh").stderr
    assert [path.name for path in Path("out").iterdir()] == ["mesh.yaml"]
    config = load.load("out/mesh.yaml").config
    assert (config.name, config.allocator) == ("my run", "slurm")
    assert (config.mesh.hosts_per_replica, config.mesh.procs_per_host) == (2, 4)
    assert config.slurm.options == {
        **{"partition": "gpu", "time": "12:00:00", "gres": "gpu:4", "exclusive": True},
        **{"signal": "B:USR1@90", "site-option": "7"},
    }
    assert config.slurm.srun == ("--network=disable_rdzv_get",)
    assert config.setup == ("module load cuda", "export NCCL_DEBUG=INFO")
    assert config.trainer.command == ("python", "train.py", "--lr", "3e-4", "--note", "a b")
    assert config.trainer.workdir == str(local.folder)
    assert config.trainer.snapshot
    for line in (5, 8, 9, 11, 12, 15, 17, 21):
        assert f"job.sh:{line}: " in said
        assert f"# job.sh:{line}: " in Path("out/mesh.yaml").read_text()
    assert "not overwriting" in local.cli("init", "out", "--from", "job.sh", status=2).stderr


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("-N2 --ntasks-per-node=4 -c 6 --gpus-per-task=1", {"gpus-per-node": "4"}),
        ("-N 2 -n 8 --cpus-per-task 6 --gpus=a100:8", {"gpus-per-node": "a100:4"}),
        ("--ntasks=8 --tasks-per-node=4 -c6 --gpu-bind=closest", {}),
    ],
)
def test_tasks_become_workers(convert, header, options):
    config, _ = convert(
        f"#SBATCH {header}\nexport OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK\nsrun python fit.py\n"
    )
    assert (config.mesh.hosts_per_replica, config.mesh.procs_per_host) == (2, 4)
    assert config.slurm.options == {"cpus-per-task": "24", **options}
    assert config.setup == ("export OMP_NUM_THREADS=6",)


@pytest.mark.parametrize(
    ("body", "command", "procs"),
    [
        (
            'export LAUNCHER="python -u -m torch.distributed.run \\\n --nproc_per_node 8 \\\n'
            ' --node_rank \\$SLURM_PROCID --role $(hostname -s): "\nCMD="t.py --a 1"\n'
            'srun --wait=60 --jobid $SLURM_JOB_ID bash -c "$LAUNCHER $CMD" 2>&1 | tee log',
            "python t.py --a 1",
            8,
        ),
        (
            'G=4; L="accelerate launch --num_processes $((G * SLURM_NNODES)) --num_machines=2"\n'
            'L="$L --machine_rank $SLURM_PROCID --mixed_precision bf16"\n'
            "srun $L t.py --num_processes 3",
            "accelerate launch --main_process_ip={master_addr} --main_process_port={master_port} "
            "--mixed_precision bf16 t.py --num_processes 3",
            4,
        ),
        (
            'A=(\n --a 1 # it\'s one\n)\nA+=(--b)\ndeepspeed --num_gpus 2 t.py "${A[@]}" "$@"',
            "python t.py --a 1 --b",
            2,
        ),
        (
            'export L="torchrun --nproc_per_node 2"\nexport CMD="$L t.py"\nexport ALL="$CMD -v"\n'
            "srun uv run $ALL",
            "uv run python t.py -v",
            2,
        ),
        ("RANK=16\nsrun python t.py --lora $RANK", "python t.py --lora 16", 1),
        ("srun -n2 bash -lc 'torchrun --nproc-per-node gpu -m pkg.t'", "python -m pkg.t", None),
        ("srun torchrun t.py ${1:-small} '${literal}'", "python t.py small ${literal}", 1),
    ],
)
def test_launch_lines(convert, body, command, procs):
    config, _ = convert(f"#SBATCH -N2\n{body}\n")
    assert list(config.trainer.command) == command.split()
    assert (config.mesh.procs_per_host, config.setup) == (procs, ())


def test_setup_and_command_give_the_arguments_that_the_script_gave(convert):
    Path("src").mkdir()
    Path("env.sh").write_text("DATA='my data'\n")
    Path("src/t.py").write_text("import os, sys; print(sys.argv[1:], os.environ['MODE'])")
    script = """\
source env.sh
cd src || exit 1
OUT=out/$(echo run)
EXTRA=""
if [ -d . ]; then
    EXTRA="--x 1"
fi
cat > settings <<END
it's $OUT
END
for f in a b; do [ -f $f ] && echo $f; done
[ -f missing ] && source missing
ARGS="--out ${OUT}_1 $EXTRA"
MODE=fast python3 t.py $ARGS "$DATA" ~/x *.py ""
"""
    config, notes = convert(script)
    assert not Path("src/settings").exists()
    assert "job.sh:8: " in notes
    assert config.trainer.workdir.endswith("/src")
    setup = "".join(f"{{ {entry}\n}} || exit 1\n" for entry in config.setup)
    ours = ["bash", "-c", f'{setup}exec "$@"', "-", *config.trainer.command]
    assert subprocess.check_output(ours, cwd="src") == subprocess.check_output(["bash", "job.sh"])


def test_the_rendezvous_stays_where_a_kept_line_uses_it(convert):
    lines = ("MASTER_ADDR=$(hostname)", "export STORE=redis://$MASTER_ADDR")
    assert convert("\n".join([*lines, "srun python t.py"]))[0].setup == lines


@pytest.mark.parametrize(
    ("launch", "runtime"),
    [
        ("srun --container-image ./i.sif --container-mounts=/a:/b,/c torchrun t.py", "pyxis"),
        ("srun singularity exec --nv -B /a:/b --bind=/c i.sif torchrun t.py", "apptainer"),
    ],
)
def test_containers(convert, launch, runtime):
    Path("i.sif").touch()
    config, _ = convert(launch)
    assert (config.container.image, config.container.runtime) == (f"{Path.cwd()}/i.sif", runtime)
    assert config.container.mounts == ("/a:/b", "/c:/c")
    assert config.trainer.command == ("python", "t.py")


def test_a_registrys_image_is_no_path_even_beside_a_folder_of_its_schemes_name(convert):
    Path("docker").mkdir()
    config, _ = convert("srun apptainer exec docker://example.org/torch python t.py")
    assert config.container.image == "docker://example.org/torch"


def test_an_empty_variable_takes_its_default_as_in_bash(convert):
    config, _ = convert('BATCH=""\nsrun python t.py --batch ${BATCH:-8} --last ${BATCH-9}')
    assert config.trainer.command == ("python", "t.py", "--batch", "8", "--last")


def test_arrays_and_further_launches_are_reported(convert):
    config, notes = convert(
        "#SBATCH -a 0-3\nsrun python fetch.py\nsrun python train.py\nsrun python eval.py\n"
    )
    assert config.trainer.command == ("python", "train.py")
    assert [note.split(":")[1] for note in notes.splitlines()] == ["1", "2", "4"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_script_from_windows(convert, encoding):
    convert(TORCHRUN)
    clean = Path("mesh.yaml").read_text()
    Path("mesh.yaml").unlink()
    Path("job.sh").write_text(TORCHRUN, encoding=encoding, newline="\r\n")
    conversion.write(Path("job.sh"), Path("mesh.yaml"))
    assert Path("mesh.yaml").read_text() == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read job.sh"),
        (b"\x7fELF\x02\x01\x01\0\0\0", "not UTF-8"),
        pytest.param(b"#" * (sbatch_script.MAX_BYTES + 1), "128 KiB at most", id="huge"),
        (b"#SBATCH -N2\necho hello\n", "job.sh: no line runs"),
        (b"\nfor s in 1 2; do\n srun python t.py\ndone\n", "job.sh:2: the launch line is inside"),
        (b'\necho "open\nsrun python t.py\n', 'job.sh:2: this " is never closed'),
        (b"#SBATCH --mem=1G --mem-per-cpu=1G\nsrun python t.py\n", "only one of mem"),
    ],
)
def test_refusals_write_nothing(local, content, message):
    if content:
        Path("job.sh").write_bytes(content)
    assert message in local.cli("init", "out", "--from", "job.sh", status=2).stderr
    assert not Path("out").exists()


def test_a_line_that_deletes_is_left_out(convert):
    config, notes = convert("#SBATCH -N2\nrm -rf out; mkdir -p out\nsrun python t.py\n")
    assert (config.setup, "this deletes files" in notes) == (("mkdir -p out",), True)
