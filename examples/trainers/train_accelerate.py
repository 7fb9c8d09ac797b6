"""A small network learns a sine, in a loop written with accelerate."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 10


def save(accelerator, folder, epoch):
    """The checkpoint gets its name only when every rank has written its part."""
    accelerator.save_state(folder / "partial")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        (folder / "partial").rename(folder / f"epoch-{epoch}")


def resume(accelerator, folder):
    """Loads the newest checkpoint, if there is one. Returns the number of epochs done."""
    epoch = max((int(p.name.removeprefix("epoch-")) for p in folder.glob("epoch-*")), default=0)
    if epoch:
        accelerator.load_state(folder / f"epoch-{epoch}")
    return epoch


def main(folder):
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    set_seed(0)
    inputs = torch.randn(3200, 1)
    loader = DataLoader(TensorDataset(inputs, inputs.sin()), batch_size=8)
    model = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    done = resume(accelerator, folder)
    step = done * len(loader)
    who = f"rank {accelerator.process_index} of {accelerator.num_processes}"
    print(f"{who} starts at step {step}")
    for epoch in range(done + 1, EPOCHS + 1):
        for x, y in loader:
            loss = nn.functional.mse_loss(model(x), y)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
        accelerator.print(f"epoch {epoch} loss {loss.item():.5f}")
        save(accelerator, folder, epoch)
    print(f"{who} ends at step {step}")
    accelerator.end_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
