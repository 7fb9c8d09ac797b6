"""How rightly and how fast hangs and stragglers are named, beside torch's own analyser."""

import re
import sys
import time
from pathlib import Path

from benchmarks.figures import local_site
from meshctl.diagnosis import stalls
from tests.diagnosis import model, paced
from tests.diagnosis.planted import HANGS, PlantedHang
from tests.trainers import environment

RANKS = 8
DUMP_SECONDS = 1.5  # a rank that holds the GIL, or is stopped, writes none


def named_by_torch(site):
    """The ranks that its analyser calls missing, or culprits."""
    (site.folder / "traces").mkdir()
    time.sleep(DUMP_SECONDS)
    analyser = [sys.executable, "-m", "torch.distributed.flight_recorder.fr_trace"]
    flags = ["--prefix", "rank_", "--allow-incomplete-ranks"]
    done = site.run(*analyser, "traces", *flags, status=None)
    said = re.findall(
        r"(?i)(?:missing ranks: \{|culprit rank )([0-9, ]+)", done.stdout + done.stderr
    )
    return {int(number) for found in said for number in re.findall("[0-9]+", found)}


def hangs(figures):
    frameworks = environment.with_frameworks() / "bin/python"
    meshctl = Path(sys.executable).with_name("meshctl")
    for trainer, kinds in HANGS.items():
        for kind in kinds:
            with local_site() as site:
                python = frameworks if trainer in ("hf", "lightning") else "python"
                options = {"python": python, "recovery": {"hang_timeout": "off"}}
                options["trainer_keys"] = {"env": {"OFFER_TRACES": "1"}}
                hang = PlantedHang(site, trainer, kind, ranks=RANKS, seed=1, **options).start()
                is_right, began = hang.is_named_by(hang.why()), time.perf_counter()
                site.run(meshctl, "why")
                seconds, theirs = time.perf_counter() - began, named_by_torch(site)
                ours = f"{'right' if is_right else 'WRONG'} in {seconds:.2f}s"
                print(f"    {trainer} {kind} on {hang.culprit}: {ours}; torch {theirs}", flush=True)
                figures.add("why", s=seconds, right=is_right)
                figures.add("torch's analyser", right=theirs == {hang.culprit})
    figures.show_count("The rank and its line", ("why", "right"))
    figures.show_count("The rank", ("torch's analyser", "right"))
    figures.show(f"meshctl why on {RANKS} ranks", ("why", "s"), target="under 2")


def modelled(figures):
    ranks = model.three_dimensions(16384, culprit=9999)
    for _ in range(5):
        began = time.perf_counter()
        (culprit,) = stalls.judge(ranks, with_replicas=False).diagnosis.culprits
        figures.add("judging", s=time.perf_counter() - began)
        assert culprit.rank == 9999
    figures.show("16,384 modelled ranks in three groups each", ("judging", "s"), target="under 1")


def stragglers(figures):
    for seconds in (0.02, 0.05, 0.2):
        for rank, part in enumerate(("forward", "data", "backward"), 1):
            with local_site() as site:
                arguments = f"9999 {seconds} --slow {rank} --slow-in {part} --slow-from 41"
                site.cli("up", paced.config(site, arguments, procs=2), "--detach")
                told = site.wait_event("straggling")
                assert [culprit["rank"] for culprit in told["culprits"]] == [rank], told
                site.cli("down", "mesh")
                figures.add(f"steps of {seconds}s", steps=paced.step_at(site, told["time"]) - 40)
        figures.show(
            "Until a rank that is 20% slower is named",
            (f"steps of {seconds}s", "steps"),
            target="30",
        )


def run(figures):
    modelled(figures)
    stragglers(figures)
    hangs(figures)
