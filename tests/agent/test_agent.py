"""A real agent, over its socket."""

import asyncio
import contextlib
import json
import signal
import socket
import ssl

import msgspec
import psutil
import pytest

from meshctl import MeshError, SupervisionError, wire
from meshctl.remote import protocol
from meshctl.wire import tls
from tests.site import eventually, named


@pytest.fixture
def agent(local):
    local.cli("up", local.config())
    info = json.loads(next(local.run_dir().glob("hosts/*.json")).read_text())
    return wire.Address("127.0.0.1", info["port"])


def ask(address, key, *requests):
    async def call():
        with contextlib.closing(await wire.connect(address, key, "the agent", 10)) as connection:
            return [await connection.call(request, 10) for request in requests][-1]

    return asyncio.run(call())


def frame(request):
    body = msgspec.msgpack.encode((0, type(request).__name__, request))
    return len(body).to_bytes(4) + body


@pytest.mark.parametrize("client", ["plain", "no certificate", "another run's key"])
def test_a_client_without_the_key_gets_nothing(local, agent, client):
    intrusion = frame(protocol.Execute(["touch", "intruded"], str(local.folder), {}, 5))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if client == "another run's key":
        context.load_cert_chain(local.write("other.pem", tls.new_key().decode()))
    reply = b""
    with (
        socket.create_connection((agent.ip, agent.port), 10) as sock,
        contextlib.suppress(ssl.SSLError, ConnectionError),
        sock if client == "plain" else context.wrap_socket(sock) as channel,
    ):
        channel.sendall(intrusion)
        reply = channel.recv(1000)

    assert reply == b"" or (client == "plain" and reply[0] == 21)  # at most a TLS alert
    assert local.cli("exec", "mesh", "--", "ls", "intruded", status=2).stdout
    assert local.run_dir().stat().st_mode & 0o777 == 0o700


def test_a_client_refuses_a_server_without_the_key(local, agent):
    with pytest.raises(SupervisionError, match="does not hold this run's key"):
        ask(agent, local.write("other.pem", tls.new_key().decode()), protocol.Hello())


def test_an_oversized_frame_ends_only_its_connection(local, agent):
    key = local.run_dir() / "key.pem"
    with tls.context(key, server=False).wrap_socket(
        socket.create_connection((agent.ip, agent.port), 10)
    ) as sock:
        sock.sendall(b"\xff" * 8)
        with contextlib.suppress(ConnectionError):
            assert sock.recv(1) == b""
    with pytest.raises(MeshError, match="over the limit"):
        ask(agent, key, protocol.Echo(bytes(129 << 20)))
    assert ask(agent, key, protocol.Hello()).host == "local0"


def test_a_replaced_supervisor_is_refused(local, agent):
    psutil.Process(local.status()["supervisor"]["pid"]).kill()
    local.wait_event("supervisor_started", epoch=2)
    local.cli("rdma-check", "--run", "mesh")  # by now the agent has heard from the new one
    with pytest.raises(SupervisionError, match="supervisor 1 has been replaced by 2"):
        ask(agent, local.run_dir() / "key.pem", protocol.Stop([""], 0, epoch=1))


def test_a_frozen_supervisor_is_replaced(local):
    local.cli("up", local.config(mesh={"hosts_per_replica": 3}, recovery={"host_timeout": 3}))
    frozen = psutil.Process(local.status()["supervisor"]["pid"])
    frozen.send_signal(signal.SIGSTOP)
    local.wait_event("supervisor_started", epoch=2)
    assert local.json("rdma-check", "--run", "mesh")["verdict"] == "pass"
    local.cli("down", "mesh")
    local.assert_nothing_left()


def test_stopping_a_fork_at_once_does_not_stop_the_agent(local, agent):
    def spec(key):
        module = "meshctl.actors.server"
        return protocol.ProcSpec(key, [], "proc.log", "/", listener=key, fork_module=module)

    async def churn():
        key = local.run_dir() / "key.pem"
        with contextlib.closing(await wire.connect(agent, key, "the agent", 10)) as connection:
            for name in map(str, range(30)):
                requests = (
                    protocol.Reserve(name),
                    protocol.Spawn(spec(name)),
                    protocol.Stop([""], 5),
                )
                await asyncio.gather(*map(connection.send, requests))
            return await connection.call(protocol.Poll(0), 10)

    seen = asyncio.run(churn())
    assert (seen.draining, seen.procs) == (False, {})


def test_workers_and_their_daemons_die_with_their_agent(local):
    command = "sh -c 'setsid sleep 1001 & sleep 1002'"
    local.cli("up", local.config(trainer={"command": command}), "--detach")

    def sleepers():
        return named("sleep", local.processes())

    eventually(lambda: len(sleepers()) == 2)
    status = local.status()
    # Or it may ask for another host, in the moment before the keeper kills it.
    psutil.Process(status["supervisor"]["pid"]).suspend()
    psutil.Process(status["hosts"][0]["agent_pid"]).kill()

    local.assert_nothing_left()
    assert local.status()["state"] == "failed"


def test_the_agent_never_loads_torch_or_the_scheduler(local):
    code = (
        "import sys, meshctl.agent.server; print(*{'torch', 'submitit', 'rich'} & set(sys.modules))"
    )
    assert local.run(local.python, "-c", code).stdout == "\n"
