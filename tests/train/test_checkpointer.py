"""What a Checkpointer takes, and what it makes of its folder."""

import json
import re
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import meshctl
from tests.site import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def saved(folder, *steps, **options):
    checkpoints = meshctl.Checkpointer(folder, **options)
    for step in steps:
        checkpoints.save({"weights": torch.full([3], step), "note": f"at {step}"}, step)
    return checkpoints


def blank():
    return {"weights": torch.zeros(3, dtype=torch.int64), "note": ""}


def test_an_empty_folder_has_nothing_and_leaves_the_state_alone(tmp_path):
    state = blank()
    assert meshctl.Checkpointer(tmp_path / "new").load(state) is None
    assert state["note"] == ""


def test_the_last_few_are_kept_as_ordinary_checkpoints(tmp_path):
    (tmp_path / "step-notes.txt").write_text("mine")
    state = blank()
    assert saved(tmp_path, 0, 1, 2, 2, 10**9, keep=2).load(state) == 10**9
    names = ["step-000000002", "step-1000000000", "step-notes.txt"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    dcp.load(state, checkpoint_id=tmp_path / names[0])
    assert (state["weights"].tolist(), state["note"]) == ([2, 2, 2], "at 2")


def test_a_checkpoint_of_plain_torch_is_loaded(tmp_path):
    dcp.save(blank() | {"note": "plain"}, checkpoint_id=tmp_path / "step-000000007")
    assert (meshctl.Checkpointer(tmp_path).load(state := blank()), state["note"]) == (7, "plain")


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "meshctl.json"])
@pytest.mark.parametrize("harm", ["cut", "flip"])
def test_a_damaged_checkpoint_is_passed_over_but_never_the_last(tmp_path, capfd, name, harm):
    def damage(step):
        data = bytearray((file := tmp_path / f"step-{step:09}" / name).read_bytes())
        data[0] ^= harm == "flip"
        file.write_bytes(data[:-9] if harm == "cut" else data)

    checkpoints, state = saved(tmp_path, 1, 2), blank()
    damage(2)
    assert (checkpoints.load(state), state["note"]) == (1, "at 1")
    assert re.search(f"step 2 in .* cannot be used: {name}", capfd.readouterr().err)
    damage(1)
    with pytest.raises(meshctl.MeshError, match="nor can any other"):
        checkpoints.load(state)


def test_what_others_have_written_is_never_removed(tmp_path):
    for step in (1, 3):
        dcp.save(blank(), checkpoint_id=tmp_path / f"step-{step:09}")
    saved(tmp_path, 3, 4, keep=1)
    first, moved, last = sorted(path.name for path in tmp_path.iterdir())
    assert (first, moved[:21], last) == (
        "step-000000001",
        "step-000000003.before",
        "step-000000004",
    )


def test_a_falling_step_is_warned_of_once(tmp_path, capfd):
    saved(tmp_path, 100)
    saved(tmp_path, 1, 2, 3)
    assert re.findall(r"step \d+ is saved after step \d+", capfd.readouterr().err) == [
        "step 1 is saved after step 100"
    ]


def test_a_save_within_a_save_is_refused(tmp_path):
    class Handler(torch.nn.Module):
        def state_dict(self):
            checkpoints.save(blank(), 1)

    checkpoints = saved(tmp_path)
    with pytest.raises(meshctl.MeshError, match="only set a flag"):
        checkpoints.save({"model": Handler()}, 1)


def test_a_later_format_is_refused(tmp_path):
    checkpoints = saved(tmp_path, 1)
    (tmp_path / "step-000000001/meshctl.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(meshctl.MeshError, match="upgrade meshctl"):
        checkpoints.load(blank())


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda c: c.save(blank(), 1.5), "a whole number"),
        (lambda c: c.save(blank(), -1), "a whole number"),
        (lambda c: c.save(torch.nn.Linear(1, 1), 1), "pass a dict"),
        (lambda c: c.save({"code": lambda: 0}, 2), "cannot write step 2"),
        (lambda c: c.load({"weights": torch.zeros(4)}), "Size mismatch"),
        (lambda c: c.load({"other": torch.zeros(4)}), "Missing key"),
        (lambda _: meshctl.Checkpointer("s3://bucket"), "is a URL"),
        (lambda _: meshctl.Checkpointer(".", keep=0), "at least 1"),
        (lambda _: meshctl.Checkpointer(".", write_every="10m"), "number of seconds"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(tmp_path, use, message):
    checkpoints = saved(tmp_path, 1)
    with pytest.raises(meshctl.MeshError, match=message):
        use(checkpoints)
    assert [path.name for path in tmp_path.iterdir()] == ["step-000000001"]


def test_ranks_that_have_not_met_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(meshctl.ConfigError, match="init_process_group"):
        saved(tmp_path, 1)


ODD_STATE = """
import os, torch, torch.distributed as dist, meshctl
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))

def state(n):
    full = torch.arange(15.0).view(5, 3) * n
    return {
        "sharded": {axis: distribute_tensor(full, mesh, [Shard(axis)]) for axis in (0, 1)},
        "short": distribute_tensor(full[:1], mesh, [Shard(0)]),
        "replicated": distribute_tensor(full, mesh, [Replicate()]),
        "kinds": [full.bfloat16(), full > 4, full.T, full[::2], full[:0], full.sum(), full * 1j],
        "parameter": torch.nn.Parameter(full.clone()),
        "large": torch.full([1 << 20], n),
        "objects": {"text": "é" * 200_000 * n, "numbers": [1, n], "pair": (n, None)},
    }

def assert_loads(checkpoints, step):
    assert checkpoints.load(found := state(0)) == step
    expected = state(step)
    assert found.pop("objects") == expected.pop("objects")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
"""


def run(site, hosts, procs, body, status=0):
    site.write("job.py", ODD_STATE + textwrap.dedent(body))
    mesh = {"replicas": 1, "hosts_per_replica": hosts, "procs_per_host": procs}
    once = {"max_restarts": 0}
    config = site.config(mesh=mesh, trainer={"command": "python job.py"}, recovery=once)
    return site.cli("up", config, status=status).stdout


@pytest.mark.slow
def test_any_state_comes_back_from_memory_and_from_files_on_other_ranks(local):
    saving = """
    checkpoints = meshctl.Checkpointer("saved")
    for step in (1, 2, 3, 5, 6):
        more = {"extra": 1} if step == 2 and dist.get_rank() else {}
        checkpoints.save(state(step) | more, step)
    assert_loads(meshctl.Checkpointer("saved"), 6)
    try:
        checkpoints.save(state(1), 7 + dist.get_rank())
    except meshctl.MeshError as error:
        print(error)
    """
    output = run(local, 2, 1, saving)
    assert "loaded step 6 from this host's memory" in output
    assert output.count("the ranks save steps 7 and 8") == 2
    assert local.events("notice") == []
    data = list(local.folder.glob("saved/step-000000006/*.distcp"))
    assert sum(file.stat().st_size for file in data) < 1.5 * (8 << 20), "shared state is held once"

    output = run(local, 1, 3, 'assert_loads(meshctl.Checkpointer("saved"), 6)')
    assert f"loaded step 6 from {local.folder}/saved/step-000000006" in output
    local.assert_nothing_left()


@pytest.mark.slow
def test_a_folder_that_cannot_be_written_is_told_of_and_fails_the_run_only_at_its_end(local):
    local.write("saved", "a file")
    run(local, 1, 1, 'meshctl.Checkpointer("saved/below").save(state(1), 1)', status=1)
    assert local.events("replica_failed") == []
    (notice,) = local.events("notice")
    assert re.search("could not be written to .*/saved/below: .*Not a directory", notice["message"])


@pytest.mark.slow
def test_a_tensor_subclass_needs_no_more_operators_than_torchs_own_checkpoints_use(local):
    body = """
        class Sparing(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                assert "foreach" not in function.__name__
                return super().__torch_function__(function, types, args, kwargs)

        checkpoints = meshctl.Checkpointer("saved")
        checkpoints.save({"moment": torch.ones(3).as_subclass(Sparing)}, 1)
        checkpoints.load(found := {"moment": torch.zeros(3)})
        print("LOADED", found["moment"].tolist())
        """
    assert "LOADED [1.0, 1.0, 1.0]" in run(local, 1, 1, body)


@pytest.mark.slow
def test_files_that_were_due_at_a_failed_save_are_written_at_the_next(local):
    body = """
        from unittest import mock
        checkpoints, no_room = meshctl.Checkpointer("saved"), meshctl.MeshError("no room")
        with mock.patch("meshctl.checkpoints.parts.Layout.fill", side_effect=no_room):
            checkpoints.save(state(1), 1)
        checkpoints.save(state(2), 2)
        checkpoints.save(state(3), 3, write=True)
        """
    run(local, 1, 1, body)
    assert [event["step"] for event in local.events("checkpoint_written")] == [2, 3]


@pytest.mark.slow
def test_files_are_written_by_the_workers_own_interpreter_and_paths(local):
    """It has no meshctl, and finds torch only by a variable that a wrapper sets."""
    local.run(sys.executable, "-m", "venv", "--without-pip", "bare")
    local.write("job.py", "import meshctl; meshctl.Checkpointer('saved').save({'n': 1}, 7)")
    local.write("job.sh", f"PYTHONPATH=$PYTHONPATH:{Path(torch.__file__).parents[1]} $1 job.py")
    local.cli("up", local.config(trainer={"command": "sh job.sh bare/bin/python"}))
    assert local.events("checkpoint_written")[0]["step"] == 7


@pytest.mark.slow
def test_the_example_resumes_under_torchrun_from_what_it_saved_under_meshctl(local):
    example = ROOT / "examples/fsdp_checkpoints.py"
    local.cli("up", "--set", "mesh.procs_per_host=2", "--", "python", example, "--steps", 48)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    done = local.run(sys.executable, *torchrun, example, "--steps", 50)
    assert "loaded step 48" in done.stderr
    assert re.search(r"step   50  loss 0\.\d+", done.stdout)
