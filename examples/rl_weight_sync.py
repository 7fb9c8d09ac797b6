"""A learner feeds generators its policy's weights. Usage: python rl_weight_sync.py [slurm]

The task is a bandit: name which of eight inputs is the largest.
"""

import sys

import torch

import meshctl

ARMS, BATCH, ROUNDS = 8, 128, 60


class Learner(meshctl.Actor):
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.policy = torch.nn.Linear(ARMS, ARMS)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=0.1)
        self.sync = meshctl.WeightSync()
        self.sync.publish(self.policy.state_dict())

    @meshctl.endpoint
    def weights(self) -> meshctl.WeightSync:
        return self.sync

    @meshctl.endpoint
    def learn(self, episodes: list[tuple[torch.Tensor, ...]]) -> float:
        inputs, actions, rewards = map(torch.cat, zip(*episodes, strict=True))
        surprise = torch.nn.functional.cross_entropy(self.policy(inputs), actions, reduction="none")
        self.optimizer.zero_grad()
        (surprise * (rewards - rewards.mean())).mean().backward()
        self.optimizer.step()
        self.sync.publish(self.policy.state_dict())
        return rewards.mean().item()


class Generator(meshctl.Actor):
    def __init__(self, sync: meshctl.WeightSync) -> None:
        torch.manual_seed(1 + meshctl.current_rank().rank)
        self.policy, self.sync = torch.nn.Linear(ARMS, ARMS), sync

    @meshctl.endpoint
    def play(self) -> tuple[torch.Tensor, ...]:
        self.policy.load_state_dict(self.sync.pull().state_dict)
        inputs = torch.randn(BATCH, ARMS)
        actions = torch.distributions.Categorical(logits=self.policy(inputs)).sample()
        return inputs, actions, (actions == inputs.argmax(1)).float()


Job = meshctl.SlurmJob if "slurm" in sys.argv else meshctl.LocalJob
with Job(meshes={"learner": 1, "generators": 2}) as job:
    hosts, env = job.state(), {"OMP_NUM_THREADS": "1"}
    learner = hosts.learner.spawn_procs(env=env).spawn("learner", Learner)
    sync = learner.weights.call_one().get()
    generators = hosts.generators.spawn_procs(env=env).spawn("generator", Generator, sync)
    for turn in range(ROUNDS + 1):
        reward = learner.learn.call_one(generators.play.call().get().values()).get()
        if turn % 20 == 0:
            print(f"round {turn:2}  reward {reward:.2f}")
