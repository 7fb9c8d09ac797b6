from meshctl.store import history


def test_offences_expire_and_one_is_not_enough(tmp_path):
    for host, times in {"old": (1, 2), "once": (4e9,), "twice": (4e9, 4e9)}.items():
        (folder := tmp_path / "history" / host).mkdir(parents=True)
        for i, time in enumerate(times):
            (folder / f"{i}.json").write_text(f'{{"time": {time}, "run": "r", "reason": "x"}}')
    known = history.repeat_offenders(history.offences(tmp_path))
    assert history.to_avoid(known, ["old", "once", "twice"], 1) == ["twice"]
    assert history.to_avoid(known, ["old", "once", "twice"], 3) == []
