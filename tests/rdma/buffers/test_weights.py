"""WeightSync."""

import os
import sys
import threading

import cloudpickle
import pytest

import meshctl
from meshctl import ConfigError
from tests.rdma.buffers.test_buffers import Remote, remote

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.mark.slow
@pytest.mark.parametrize("files", [False, True])
def test_a_reader_never_gets_a_mix_of_versions(shared_job, tmp_path, files):
    import torch

    def publish_for_ever(kept):
        sync = meshctl.WeightSync(tmp_path if files else None)
        weights = {f"w{i}": torch.zeros(100, 200, dtype=torch.bfloat16).T for i in range(8)}

        def loop():
            for version in range(1, 10**9):
                for tensor in weights.values():
                    tensor.fill_(version % 200)
                sync.publish({"model": weights, "tied": weights["w0"], "step": version})

        threading.Thread(target=loop, daemon=True).start()
        return sync

    with remote(shared_job, OMP_NUM_THREADS="1") as run:
        sync, seen = run(publish_for_ever), 0
        for _ in range(20):
            version, state, channel = sync.pull(newer_than=seen)
            assert (version > seen, state["step"]) == (True, version)
            assert torch.cat([*state["model"].values()]).unique().tolist() == [version % 200]
            assert (state["tied"] is state["model"]["w0"], channel) == (
                True,
                "files" if files else "memory",
            )
            seen = version
        with pytest.raises(TimeoutError):
            sync.pull(newer_than=10**9, timeout=0.1)
    assert len(os.listdir(tmp_path)) == files  # noqa: PTH208


@pytest.mark.slow
@pytest.mark.parametrize("files", [False, True])
def test_pulling_into_tensors_of_any_layout(tmp_path, files):
    import torch

    def state():
        model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5))
        return {"model": model.state_dict(keep_vars=True), "none": torch.ones(0, 2), "step": 0}

    theirs, mine, sync = state(), state(), meshctl.WeightSync(tmp_path if files else None)
    large = torch.randn(3000, 2000)  # more than goes through scratch memory at once
    sync.publish(theirs | {"step": 7, "large": large, "unwanted": torch.ones(2)})
    mine["large"] = torch.zeros(2000, 3000, dtype=torch.bfloat16).T
    for wrong, words in [
        ({"modle": mine["model"]}, "into..modle.. was not published; did you mean 'model'"),
        (mine | {"large": torch.zeros(3)}, r"has the shape \(3,\), but \(3000, 2000\)"),
        (mine | {"large": None}, "lacks the tensors"),
        (mine | {"large": torch.zeros(1).expand(3000, 2000)}, "is expanded"),
        (torch.nn.Linear(3, 5), "state_dict"),
    ]:
        with pytest.raises(ConfigError, match=words):
            sync.pull(into=wrong)
    with pytest.raises(ConfigError, match="cannot be pickled"):
        sync.publish({"lock": threading.Lock()})
    assert not torch.equal(mine["model"]["0.weight"], theirs["model"]["0.weight"])

    assert sync.pull(into=mine).state_dict is mine
    assert (mine["step"], "unwanted" in mine) == (7, False)
    assert torch.equal(mine["large"], large.bfloat16())
    torch.testing.assert_close(mine["model"], theirs["model"], rtol=0, atol=0)
    assert isinstance(sync.pull().state_dict["model"]["0.weight"], torch.nn.Parameter)


@pytest.mark.slow
@pytest.mark.parametrize("files", [(), ("0", "1"), ("1",)], ids=["buffers", "files", "both"])
def test_shards_of_several_ranks_reach_readers_that_are_sharded_otherwise(
    shared_job, tmp_path, files
):
    import torch

    def whole(version):
        shapes = {"rows": (7, 4), "columns": (4, 5), "tiny": (1,), "same": (3,)}
        return {k: torch.arange(torch.Size(s).numel()).view(s) + version for k, s in shapes.items()}

    def spread(kept, state, **dimensions):
        from torch.distributed import init_device_mesh
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        mesh = kept["mesh"] = kept.get("mesh") or init_device_mesh("cpu", (2,))
        how = {key: Shard(dimensions[key]) if key in dimensions else Replicate() for key in state}
        return {
            k: distribute_tensor(t, mesh, [how[k]], src_data_rank=None) for k, t in state.items()
        }

    def publish(kept, version):
        folder = tmp_path if os.environ["RANK"] in files else None
        sync = kept.setdefault("sync", meshctl.WeightSync(folder))
        sync.publish(spread(kept, whole(version), rows=0, columns=1, tiny=0))
        return sync

    def pull(kept, sync):
        mine = spread(kept, whole(0), rows=1, columns=0, same=0)
        version = sync.pull(into=mine).version
        return {key: tensor.full_tensor() for key, tensor in mine.items()}, version

    procs = shared_job.state().a.spawn_procs(env={"OMP_NUM_THREADS": "1"})
    procs.setup_torch_env()
    ranks = procs.spawn("ranks", Remote)
    sync = ranks.run.call(publish, 1).get(120).item(hosts=1)
    torch.testing.assert_close(sync.pull().state_dict, whole(1))

    ranks.slice(hosts=0).run.call_one(publish, 2).get(60)
    with pytest.raises(TimeoutError, match="not every rank published version 2"):
        sync.pull(timeout=0.3)
    ranks.slice(hosts=1).run.call_one(publish, 2).get(60)
    torch.testing.assert_close(ranks.run.call(pull, sync).get(60).values(), [(whole(2), 2)] * 2)
    procs.stop().get()
