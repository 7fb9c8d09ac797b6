"""A small byte-level language model, trained by replica groups that can die and rejoin.

Run it with `meshctl up mesh.yaml`, and make it yours. Each step, the groups that are alive form a
quorum and average their gradients. One that has been away first fetches its state from a peer.
"""

import argparse
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import meshctl

CONTEXT, WIDTH, LAYERS, BATCH = 64, 64, 2, 16
TIMEOUT = timedelta(seconds=20)  # survivors wait this long for a host that died in a collective


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: torch.Tensor) -> Any:
        hidden = self.tokens(tokens) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=tokens.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


class Trainer:
    def __init__(self, text: bytes, checkpoints: Path) -> None:
        self.replica, self.rank = int(os.environ["REPLICA_GROUP_ID"]), int(os.environ["RANK"])
        self.checkpoints = meshctl.Checkpointer(checkpoints)
        self.device = torch.device("cpu")
        if torch.cuda.is_available():
            index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
            torch.cuda.set_device(index)
            self.device = torch.device("cuda", index)
        torch.manual_seed(0)
        self.text = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        self.model = LanguageModel().to(self.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-3)

        nccl = os.environ.get("MESHCTL_BACKEND") == "nccl"
        dist.init_process_group("nccl" if nccl else "gloo", timeout=15 * TIMEOUT)
        resumed = self.load_checkpoint()
        self.manager = torchft.Manager(
            pg=(torchft.ProcessGroupNCCL if nccl else torchft.ProcessGroupGloo)(timeout=TIMEOUT),
            state_dict=self.state,
            load_state_dict=self.restore,
            min_replica_size=1,
            use_async_quorum=False,
            replica_id=f"replica_{self.replica}",
            timeout=TIMEOUT,
            checkpoint_transport=meshctl.RDMATransport(),  # heal over the checked fabric
        )
        self.manager.load_state_dict({"step": resumed, "batches_committed": 0})

    def state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def restore(self, state: dict[str, Any]) -> None:
        model, optimizer = state["model"], state["optimizer"]
        set_state_dict(
            self.model, self.optimizer, model_state_dict=model, optim_state_dict=optimizer
        )

    def step(self) -> float | None:
        """One step's loss, or None if a failure somewhere voided the step."""
        self.optimizer.zero_grad()
        self.manager.start_quorum()  # this is also where a replica that is behind heals
        seed = hash((self.manager.current_step(), self.replica, self.rank))
        dice = torch.Generator().manual_seed(seed)
        starts = torch.randint(len(self.text) - CONTEXT, (BATCH, 1), generator=dice)
        batch = self.text[starts + torch.arange(CONTEXT + 1)].to(self.device, torch.long)
        loss = nn.functional.cross_entropy(self.model(batch[:, :-1]).mT, batch[:, 1:])
        loss.backward()

        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        flat = nn.utils.parameters_to_vector(gradients)
        # Not torchft's DDP wrapper: without meshctl's patch, a peer's death crashes it on gloo.
        self.manager.allreduce(flat).wait()  # across the replica groups
        dist.all_reduce(flat)  # and within this one
        nn.utils.vector_to_parameters(flat / dist.get_world_size(), gradients)
        if not self.manager.should_commit():
            return None
        self.optimizer.step()
        return loss.item()

    def load_checkpoint(self) -> int:
        """It matters only if no other replica lives to heal this one."""
        state = self.state()
        step = self.checkpoints.load(state)
        self.restore(state)
        return step or 0

    def save_checkpoint(self, write_every: int) -> None:
        """Each replica keeps every step in memory, and one of them writes the files."""
        step = self.manager.current_step()
        write = step % write_every == 0 and self.manager.participating_rank() == 0
        self.checkpoints.save(self.state(), step, write=write)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--text", type=Path, help="a file to learn; default: Python's own manual")
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS", help="to files")
    args = parser.parse_args()
    if "TORCHFT_LIGHTHOUSE" not in os.environ:
        parser.error("start this with `meshctl up`, from a config that has a `lighthouse:` section")
    text = args.text.read_bytes() if args.text else "".join(topics.values()).encode()
    if len(text) <= CONTEXT:
        parser.error(f"--text needs more than {CONTEXT} bytes")
    torch.set_num_threads(1)  # more only slow a model this small; drop the line as yours grows

    signals: list[int] = []  # SIGTERM comes before the time limit, and with `meshctl down`
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    trainer = Trainer(text, args.checkpoints)
    manager = trainer.manager
    while manager.current_step() < args.steps and not signals:
        loss, step = trainer.step(), manager.current_step()
        if loss is None:
            continue
        trainer.save_checkpoint(args.save_every)
        if trainer.rank == 0 and (step == 1 or step % 50 == 0):
            print(f"step {step:4}  loss {loss:.3f}  replicas {manager.num_participants()}")
    manager.shutdown(wait=False)
    dist.destroy_process_group()
    sys.exit(128 + signals[0] if signals else 0)


if __name__ == "__main__":
    main()
