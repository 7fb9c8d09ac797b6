import asyncio

from meshctl.agent.collector import Collector
from meshctl.remote.protocol import HostState, PollSection, RelayedPoll
from meshctl.wire import Address


def test_a_state_is_sent_only_to_a_supervisor_that_lacks_it(tmp_path):
    host = {"revision": 1, "procs": {}, "port_changes": [], "draining": False, "relayed": False}
    collector = Collector("h", tmp_path, 10, {RelayedPoll: lambda _: HostState(**host)})

    def is_sent(epoch=1, new=(), **changes):
        host.update(changes)
        request = PollSection(epoch, {"h": None}, dict.fromkeys(new, Address("127.0.0.1", 1)), 5)
        answer = asyncio.run(collector.poll(request))["h"]
        assert answer.clock == host["clock"]
        assert answer.state in (None, HostState(**host))
        return answer.state is not None

    assert is_sent(new=["h"], clock=1)
    assert not is_sent(clock=2)
    assert is_sent(unanswered=["/data"])  # which is no new revision
    assert not is_sent(clock=3)
    assert is_sent(new=["h"])
    assert is_sent(epoch=2)
