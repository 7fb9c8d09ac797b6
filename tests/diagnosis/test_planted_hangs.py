"""Real trainers that hang, with no change for meshctl's sake."""

import pytest

from tests.diagnosis.planted import HANGS, PlantedHang
from tests.marks import mostly_long

pytestmark = pytest.mark.slow

CASES = [(trainer, kind) for trainer in ("ddp", "fsdp", "torchft") for kind in HANGS[trainer]]


@pytest.mark.parametrize(("trainer", "kind"), mostly_long(CASES, every=6))
def test_why_names_the_rank_and_its_line(local, trainer, kind):
    hang = PlantedHang(local, trainer, kind, recovery={"hang_timeout": "off"}).start()
    found = hang.why()
    assert hang.is_named_by(found), found["summary"]
    assert f"hangs.py:{hang.line()})" in found["stacks"][0]["stack"]
    shown = local.cli("why").stdout
    print(shown)
    assert f"(hangs.py:{hang.line()})" in shown.splitlines()[0]
    assert len(shown.splitlines()) <= 30
