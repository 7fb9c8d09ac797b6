from meshctl.supervisor.policy.liveness import MemberView, NewcomerView, decide


def test_a_member_is_lost_by_silence_refusal_or_the_schedulers_signal():
    assert decide(MemberView("h", 10, heard_at=0), now=10) is None
    silent = decide(MemberView("h", 10, heard_at=0, problem="no route to host"), now=11)
    assert (silent.kind, silent.reason) == ("silent", "silent for 10.0s (no route to host)")
    assert decide(MemberView("h", 10, heard_at=0, refused=True), now=0).kind == "agent-gone"
    assert decide(MemberView("h", 10, heard_at=0, draining=True), now=0).kind == "reclaimed"


def test_a_newcomer_has_until_start_timeout_unless_its_script_has_failed():
    assert decide(NewcomerView("h", 300, 0), now=300) is None
    assert decide(NewcomerView("h", 300, 0), now=301).kind == "no-agent"
    assert decide(NewcomerView("h", 300, 0, announced=True), now=301).kind == "unreachable"
    failed = decide(NewcomerView("h", 300, 0, failed_with="first\nlast"), now=0)
    assert failed.reason.splitlines() == ["its agent could not start: last", "first", "last"]
