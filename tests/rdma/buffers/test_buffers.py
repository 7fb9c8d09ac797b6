"""RDMABuffer and the healing transport."""

import contextlib
import pickle
import shutil
import socket
import sys
import warnings

import cloudpickle
import pytest

import meshctl
from meshctl import ActorError, ConfigError, RDMABuffer
from tests.site import PROGRAMS, Training

cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Remote(meshctl.Actor):
    def __init__(self):
        self.kept = {}

    @meshctl.endpoint
    def run(self, function, *args):
        return function(self.kept, *args)


@contextlib.contextmanager
def remote(job, **env):
    procs = job.state().a.slice(hosts=0).spawn_procs(env=env)
    actor = procs.spawn("remote", Remote)
    yield lambda *args: actor.run.call_one(*args).get(timeout=120)
    procs.stop().get()


def run_suite(site, job, channel, **env):
    shutil.copy(PROGRAMS / "buffer_suite.py", site.folder)
    output = site.run(site.python, "buffer_suite.py", job, channel, env=env, timeout=600).stdout
    assert output.count("passed") == 7, output


@pytest.mark.parametrize("channel", ["memory", "tcp"])
def test_the_suite(local, channel):
    run_suite(local, "LocalJob", channel)


@pytest.mark.parametrize("binding", ["pyverbs", "ctypes"])
def test_the_suite_over_verbs(roce, binding):
    def packets():
        return [roce.lab.counter(2, rail, "sent_pkts") for rail in (0, 1)]

    before = packets()
    run_suite(roce, "SlurmJob", "verbs", MESHCTL_VERBS=binding)
    # The peer writes over 18 MiB, in packets of 4 KiB, and each rail takes a share.
    assert min(after - first for first, after in zip(before, packets(), strict=True)) > 1500


@pytest.mark.long
def test_losing_rails_and_running_out_of_locked_memory(roce):
    shutil.copy(PROGRAMS / "buffer_troubles.py", roce.folder)
    script = roce.start(roce.python, "buffer_troubles.py", stdin=-1)

    def then():
        script.stdin.write("\n")
        script.stdin.flush()
        return script.stdout.readline() or script.stderr.read()

    assert script.stdout.readline().startswith("memlock: RDMA is required, but locked memory")
    roce.lab("fault", "slow", 1, 1, "20mbit")  # so that this rail is surely still at work
    assert then() == "writing\n"
    roce.lab("fault", "drop", 2, 1, 1)
    assert then() == "verbs intact\n"
    roce.lab("fault", "drop", 2, 1, 0)
    assert then() == "tcp intact\n"
    assert script.wait(60) == 0


@pytest.mark.slow
def test_a_killed_replica_heals_with_identical_weights(local):
    assert Training(local, healing=True).start().kill_and_heal() == "memory"


def test_falling_back_warns_once_in_a_run_and_is_an_error_if_rdma_is_required(shared_job):
    def read_twice(_, buffer):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            channels = [buffer.read_into(bytearray(3)).get().channel for _ in range(2)]
        return meshctl.rdma_available(), channels, [str(warning.message) for warning in caught]

    buffer = RDMABuffer(b"abc")
    with remote(shared_job, MESHCTL_CHANNELS="verbs,tcp") as run:
        available, channels, (warning,) = run(read_twice, buffer)
    with remote(shared_job, MESHCTL_CHANNELS="verbs,tcp") as run:
        assert run(read_twice, buffer)[2] == []
    assert (available, channels, "has no RDMA port" in warning) == (False, ["tcp", "tcp"], True)
    with (
        remote(shared_job, MESHCTL_CHANNELS="verbs,tcp", MESHCTL_RDMA="require") as run,
        pytest.raises(ActorError, match="FabricError: RDMA is required"),
    ):
        run(read_twice, buffer)


def test_only_members_of_the_run_reach_a_buffer(shared_job, tmp_path):
    with remote(shared_job) as run:
        buffer = run(lambda _: RDMABuffer(b"secret"))
        with (
            socket.create_connection(buffer._contact[:2], 10) as sock,
            contextlib.suppress(ConnectionError),
        ):
            sock.sendall(bytes(64) + b"\0\0\0\1\xc0")
            assert len(b"".join(iter(lambda: sock.recv(100), b""))) <= 32  # only its challenge
        (tmp_path / "key.pem").write_text("another run's")
        stranger = pickle.loads(pickle.dumps(buffer))
        stranger._contact = buffer._contact._replace(key=str(tmp_path / "key.pem"))
        with pytest.raises(meshctl.SupervisionError):
            stranger.read_into(bytearray(6)).get()
        buffer.read_into(local := bytearray(6)).get()
    assert local == b"secret"


@pytest.mark.slow
def test_tensors_and_arrays_of_any_type_are_not_copied(shared_job):
    import numpy
    import torch

    def fill(_, buffer, dtype):
        buffer.write_from(torch.arange(6).to(dtype).reshape(2, 3)).get()

    with remote(shared_job) as run:
        for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.bool):
            tensor = torch.zeros(3, 3, dtype=dtype)
            run(fill, RDMABuffer(tensor[1:]), dtype)
            assert (
                tensor.flatten().tolist() == torch.tensor([0, 0, 0, *range(6)]).to(dtype).tolist()
            )
        run(fill, RDMABuffer(array := numpy.zeros(6, numpy.int32)), torch.int32)
    assert array.tolist() == list(range(6))
    for strided in (torch.zeros(2, 3).T, numpy.zeros((2, 3)).T):
        with pytest.raises(ConfigError, match="not contiguous"):
            RDMABuffer(strided)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_device_memory_at_either_end(shared_job, device):
    """Without a GPU, half-precision CPU tensors take the path that stages device memory."""
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    count = 20 * 2**20 + 5  # three slots

    def make(kept, seed, on_device):
        from meshctl.rdma.buffers import memory

        if device == "cpu":
            memory.is_on_device = lambda tensor: tensor.dtype == torch.float16
        values = (torch.arange(count) * seed % 1021).to(torch.int16)
        kept["tensor"] = values.view(torch.float16).to(device).clone() if on_device else values
        return RDMABuffer(kept["tensor"])

    def holds(kept, seed):
        return torch.equal(
            kept["tensor"].cpu().view(torch.int16).long(), torch.arange(count) * seed % 1021
        )

    with remote(shared_job) as owner, remote(shared_job) as peer:
        for far, near in ((True, True), (True, False), (False, True)):
            buffer = owner(make, 3, far)
            peer(make, 5, near)
            peer(lambda kept, buffer: buffer.read_into(kept["tensor"]).get(), buffer)
            assert peer(holds, 3)
            peer(make, 7, near)
            peer(lambda kept, buffer: buffer.write_from(kept["tensor"]).get(), buffer)
            assert owner(holds, 7)
            if far:  # or healing would break the backward pass that is under way
                assert owner(lambda kept: kept["tensor"]._version) == 0


def test_a_dead_owners_port_in_new_hands(shared_job):
    with remote(shared_job) as run:
        dead = run(lambda _: RDMABuffer(b"old"))
        dead.read_into(bytearray(3)).get()
    with remote(shared_job) as run:
        live = run(lambda _: RDMABuffer(b"new"))
        dead._contact = live._contact
        for _ in range(2):
            with pytest.raises(meshctl.SupervisionError, match="is gone"):
                dead.read_into(bytearray(3)).get()
            live.read_into(local := bytearray(3)).get()
    assert local == b"new"


def test_two_jobs_in_one_script_keep_their_own_buffers(shared_job, local):
    def read(_, buffer):
        return buffer.read_into(local := bytearray(4)).get().channel, bytes(local)

    ours = RDMABuffer(b"ours")
    with remote(shared_job, MESHCTL_CHANNELS="tcp") as first:
        with meshctl.LocalJob({"a": 1}, rdma={"mode": "off"}) as job, remote(job) as second:
            assert (first(read, ours), second(read, ours)) == (
                ("tcp", b"ours"),
                ("memory", b"ours"),
            )
        shutil.rmtree(local.run_dir("job"))
        assert first(read, RDMABuffer(b"late")) == ("tcp", b"late")
