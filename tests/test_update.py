"""`meshctl update` on live runs."""

import json
import signal

import pytest

from tests.site import Training, eventually

# It saves on SIGTERM, and says what it is each time that it starts.
STEPPER = """\
import pathlib, signal, sys, time, meshctl, model
saved, stops = pathlib.Path("saved"), []
signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
step = int(saved.read_text()) if saved.exists() else 0
print("SAW", model.NAME, *sys.argv[1:], "from", step)
while not stops:
    step += 1
    meshctl.progress(step)
    time.sleep(0.05)
saved.write_text(str(step))
print("SAVED", step)
"""


def start(site, *, snapshot=True, **sections):
    site.write("train.py", STEPPER)
    site.write("model.py", "NAME = 'first'")
    trainer = {"command": "python train.py", "snapshot": snapshot}
    site.cli("up", site.config(trainer=trainer, **sections), "--detach")


def said(site, word):
    lines = site.cli("logs", "--no-fold").stdout.splitlines()
    return [line.partition(f"{word} ")[2] for line in lines if f"{word} " in line]


def edit(site, old, new):
    source = (site.folder / "ft_trainer.py").read_text()
    assert old in source
    site.write("ft_trainer.py", source.replace(old, new))
    return source


def test_one_replica_saves_and_resumes_on_the_new_revision(local):
    local.run("sh", "-c", "git init -q; printf 'home\nsaved\ntold\n' > .gitignore")
    start(local, notify=["sh", "-c", "cat >> told"])
    local.wait_event("replica_joined")
    local.write("model.py", "NAME = 'second'")
    local.run("sh", "-c", "git add .; git -c user.name=a -c user.email=a@b commit -qm a")
    commit = local.run("git", "rev-parse", "HEAD").stdout.strip()

    update = local.start_cli("update", "mesh", "--", "torchrun", "train.py", "--lr=1")
    assert "in place of torchrun" in update.stderr.readline()
    assert "all workers stop" in update.stderr.readline()
    update.send_signal(signal.SIGINT)
    assert update.wait(60) == 130
    assert local.wait_event("update_ended")["succeeded"]
    assert said(local, "SAW") == ["first from 0", f"second --lr=1 from {said(local, 'SAVED')[0]}"]

    for source, why in (
        ("1 / 0", 'model.py", line 1'),
        ("raise SystemExit", "exited with status 0 before its first step"),
    ):
        local.write("model.py", source)
        failed = local.cli("update", "mesh", "--", "python", "train.py", "--lr=2", status=1)
        assert why in failed.stderr
        assert "back on the revision before" in failed.stderr
        assert said(local, "SAW")[-1] == f"second --lr=1 from {said(local, 'SAVED')[-1]}"

    status = local.status()
    assert (status["command"], status["commit"]) == (["python", "train.py", "--lr=1"], commit)
    assert (status["state"], status["update"]) == ("running", "")
    told = {json.loads(line)["event"] for line in (local.folder / "told").read_text().splitlines()}
    assert told >= {"update_started", "update_failed", "update_ended"}


def test_an_update_under_load_loses_no_step_and_a_broken_one_rolls_back(local):
    training = Training(local, trainer={"snapshot": True}, recovery={"max_restarts": 0}).start()
    good = edit(local, "Linear(32, 64)", "Linear(32, 96)")
    edit(local, "Linear(64, 1)", "Linear(96, 1)")
    untouched = local.status()["workers"][1]

    failed = local.run(local.python, "-m", "meshctl", "update", "mesh", status=1)

    assert "net.0.weight is [96, 32] in the new code" in failed.stderr
    assert local.status()["workers"][1] == untouched
    training.wait_full_strength()

    local.write("ft_trainer.py", good.replace("loss=loss.item(),", "is_new=True,"))
    update = local.start_cli("update", "mesh")
    local.wait_event("update_started", number=2)
    assert "update 2 is under way" in local.cli("update", "mesh", status=2).stderr
    assert "update 2 is under way" in local.cli("status").stdout
    assert update.wait(120) == 0
    assert all(training.commits(replica)[-1]["is_new"] for replica in (0, 1))
    assert local.events("state_lost") == []
    local.cli("report")
    training.finish()


@pytest.mark.long
def test_without_a_snapshot_the_hosts_wait_for_mended_code(local):
    start(local, snapshot=False)
    local.wait_event("replica_joined")
    local.write("model.py", "1 / 0")

    failed = local.cli("update", "mesh", status=1)

    assert "no old code to go back to" in failed.stderr
    assert "NOTHING TRAINS" in local.status()["update"]
    local.write("model.py", "NAME = 'mended'")
    local.cli("update", "mesh")
    assert said(local, "SAW") == ["first from 0", f"mended from {said(local, 'SAVED')[0]}"]
    assert local.events("notice") == []


def test_a_run_that_waits_for_hosts_starts_on_the_new_revision(local):
    start(local, setup=[f"until [ -e {local.folder}/go ]; do sleep 0.1; done"])
    local.write("model.py", "NAME = 'second'")
    local.cli("update", "mesh", "--", "python", "train.py", "--lr=1")
    local.write("model.py", "NAME = 'third'")
    assert "waits for hosts" in local.cli("update", "mesh").stderr
    assert local.status()["update"] == "update 1 waits for the run to get hosts"

    local.write("model.py", "NAME = 'never given'")
    local.write("go", "")

    assert eventually(lambda: said(local, "SAW")) == ["third --lr=1 from 0"]


def test_what_cannot_be_updated_is_refused(local):
    start(local)
    local.wait_event("replica_joined")
    for command, why in (
        ("python trian.py", "there is no trian.py in"),
        ("srun python train.py", "use `python train.py`"),
        ("torchrun --nproc-per-node 4 train.py", "another number of workers"),
        ("torchrun --nnodes 2 train.py", "a replica has 1 host"),
    ):
        assert why in local.cli("update", "mesh", "--", *command.split(), status=2).stderr
    assert local.events("replica_stopping") == []
    local.cli("down", "mesh")
    assert "has ended" in local.cli("update", "mesh", status=1).stderr
    local.cli("up", local.config("bare"), "--detach")
    assert "has no trainer" in local.cli("update", "bare", status=2).stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("    args = parser", "    time.sleep(1e6)\n    args = parser", "took no step"),
        ("    args = parser", "    return\n    args = parser", "before its first step"),
        ("    transport = None", "    while True: sgd.step(); time.sleep(0.05)", "took no step"),
        ("        data = torch", "        time.sleep(1e6)\n        data = torch", "took no step"),
        ("< args.steps:", "< args.steps and not started:", "the others trained on"),
        ("            loss.backward()", "            assert not replica; loss.backward()", "a 1 "),
    ],
    ids=["hangs", "exits", "trains-alone", "only-heartbeats", "ends-early", "second-replica"],
)
def test_each_way_of_being_broken_loses_no_step(local, old, new, why):
    recovery = {"max_restarts": 0, "start_timeout": 20}
    training = Training(local, trainer={"snapshot": True}, recovery=recovery).start()
    edit(local, old, new)

    failed = local.cli("update", "mesh", status=1)

    assert why in failed.stderr.partition("update 1 failed")[2]
    training.wait_full_strength()
    assert local.events("state_lost") == []
    training.finish()


@pytest.mark.long
def test_an_update_outlives_its_supervisor_and_a_killed_replica(local):
    training = Training(local, mesh={"replicas": 3}, trainer={"snapshot": True}).start()
    edit(local, "loss=loss.item(),", "is_new=True,")
    update = local.start_cli("update", "mesh")
    local.wait_event("replica_starting", replica=0, incarnation=1)
    local.cli("inject", "mesh", "kill-supervisor")
    local.wait_event("supervisor_started", epoch=2)
    local.cli("inject", "mesh", "kill", "--replica", "2")

    assert update.wait(200) == 0
    assert all(training.commits(replica)[-1]["is_new"] for replica in range(3))
    training.finish()


@pytest.mark.long
def test_the_revision_outlives_a_renewed_allocation(slurm):
    start(slurm, slurm={"time": "1m"}, recovery={"resubmit": 1, "checkpoint_time": 15})
    slurm.wait_event("replica_joined")
    slurm.write("model.py", "NAME = 'second'")
    slurm.cli("update", "mesh", "--", "python", "train.py", "--lr=1")
    slurm.write("model.py", "NAME = 'never given'")

    slurm.wait_event("renewing")
    slurm.wait_event("replica_joined", 3)

    assert said(slurm, "SAW")[-1] == f"second --lr=1 from {said(slurm, 'SAVED')[-1]}"
    slurm.cli("down", "mesh")
