import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshctl import ConfigError
from meshctl.hostlist import expand, fold

names = st.from_regex(r"[ab]{1,2}([0-9]{1,2}[x-])?[019]{0,3}", fullmatch=True)


@pytest.mark.parametrize(
    ("hostlist", "hosts"),
    [
        ("nodeA,nodeB[001,003],nodeC", "nodeA nodeB001 nodeB003 nodeC"),
        ("rack[0-1]_blade[0-1]", "rack0_blade0 rack0_blade1 rack1_blade0 rack1_blade1"),
        ("n[1-2]-ib", "n1-ib n2-ib"),
        ("n[9-11],m[099-100]", "n9 n10 n11 m099 m100"),
        ("", ""),
    ],
)
def test_expand(hostlist, hosts):
    assert expand(hostlist) == hosts.split()


@pytest.mark.parametrize(
    "bad", ["n[1-", "n]", "n[3-1]", "n[]", "n[a]", "n[1-999999999999]", "a[1-300]b[1-300]", "n;ls"]
)
def test_a_bad_list_is_refused_at_once(bad):
    with pytest.raises(ConfigError, match="bad host list"):
        expand(bad)


def test_fold():
    assert fold(["gpu03", "gpu01", "gpu02", "gpu10", "login", "gpu02"]) == "gpu[01-03,10],login"


@given(st.sets(names, max_size=30))
def test_folding_loses_nothing(hosts):
    assert sorted(expand(fold(hosts))) == sorted(hosts)


def test_recorded_output_of_scontrol(data):
    vectors = json.loads((data / "slurm" / "hostlist-vectors.json").read_text())["expand"]
    well_formed = r"([\w.-]+(\[\d+(-\d+)?(,\d+(-\d+)?)*\][\w.-]*){0,2},?)+"
    usable = [
        v
        for v in vectors
        if v["hosts"]
        and re.fullmatch(well_formed, v["expr"])
        and v["expr"].count("[") < 3
        and not v.get("stderr")
    ]
    assert len(usable) > 15
    assert [expand(v["expr"]) for v in usable] == [v["hosts"] for v in usable]


def test_the_real_scontrol_agrees(slurm_lab):
    @settings(max_examples=25)
    @given(st.sets(names, min_size=1, max_size=30))
    def agree(hosts):
        theirs = slurm_lab("exec", "scontrol", "show", "hostlist", ",".join(sorted(hosts))).strip()
        assert sorted(expand(theirs)) == sorted(hosts)
        assert slurm_lab("exec", "scontrol", "show", "hostnames", fold(hosts)).split() == expand(
            fold(hosts)
        )

    agree()
