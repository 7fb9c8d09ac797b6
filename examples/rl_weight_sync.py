"""An FSDP2 learner feeds four generators. Usage: python rl_weight_sync.py [slurm] [ROUNDS]

The task is a bandit: name which of eight inputs is the largest. Kill a generator, or its host,
and the learning goes on while it is mended.
"""

import sys
import time

import torch
import torch.distributed as dist

import meshctl

ARMS, BATCH = 8, 128
ROUNDS = int(sys.argv[-1]) if sys.argv[-1].isdecimal() else 100


class Learner(meshctl.Actor):
    def __init__(self) -> None:
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("gloo")
        torch.manual_seed(0)
        self.policy = torch.nn.Linear(ARMS, ARMS)
        fully_shard(self.policy, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=0.03)
        self.sync = meshctl.WeightSync()
        self.sync.publish(self.policy.state_dict())  # each rank, its own shards

    @meshctl.endpoint
    def weights(self) -> meshctl.WeightSync:
        return self.sync

    @meshctl.endpoint
    def learn(self, episodes: list[tuple[torch.Tensor, ...]]) -> None:
        mine = slice(dist.get_rank(), None, dist.get_world_size())
        inputs, actions, rewards = (torch.cat(each)[mine] for each in zip(*episodes, strict=True))
        surprise = torch.nn.functional.cross_entropy(self.policy(inputs), actions, reduction="none")
        self.optimizer.zero_grad()
        (surprise * (rewards - rewards.mean())).mean().backward()
        self.optimizer.step()
        self.sync.publish(self.policy.state_dict())


class Generator(meshctl.Actor):
    def __init__(self, sync: meshctl.WeightSync) -> None:
        torch.manual_seed(1 + meshctl.current_rank().rank)
        self.policy, self.sync = torch.nn.Linear(ARMS, ARMS), sync

    @meshctl.endpoint
    def play(self) -> tuple[torch.Tensor, ...]:
        self.sync.pull(into=self.policy.state_dict())
        time.sleep(0.05)  # a real rollout is slow
        inputs = torch.randn(BATCH, ARMS)
        actions = torch.distributions.Categorical(logits=self.policy(inputs)).sample()
        return inputs, actions, (actions == inputs.argmax(1)).float()


Job = meshctl.SlurmJob if "slurm" in sys.argv else meshctl.LocalJob
with Job(meshes={"learner": 1, "generators": 2}, spares=1) as job:
    hosts, env = job.state(), {"OMP_NUM_THREADS": "1"}
    procs = hosts.learner.spawn_procs({"gpus": 2}, env=env, name="learner")
    procs.setup_torch_env()
    learner = procs.spawn("learner", Learner)
    sync = learner.weights.choose().get()  # any rank's leads to them all

    procs = hosts.generators.spawn_procs({"gpus": 2}, env=env, name="generator", max_restarts=3)
    generators = procs.spawn("generator", Generator, sync)
    print(f"generators on {', '.join(hosts.generators.names)}", flush=True)
    for turn in range(ROUNDS + 1):
        episodes = list(generators.play.call_alive().get().values())
        learner.learn.call(episodes).get()
        if turn % 10 == 0:
            reward = torch.cat([rewards for *_, rewards in episodes]).mean()
            print(f"round {turn:3}  generators {len(episodes)}  reward {reward:.2f}", flush=True)
