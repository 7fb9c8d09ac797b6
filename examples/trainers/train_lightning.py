"""A small network learns a sine, under Lightning."""

import os
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Sine(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1))

    def training_step(self, batch):
        x, y = batch
        return nn.functional.mse_loss(self.net(x), y)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def on_train_start(self):
        self.announce("starts")

    def on_train_end(self):
        self.announce("ends")

    def announce(self, verb):
        who = f"rank {self.global_rank} of {self.trainer.world_size}"
        print(f"{who} {verb} at step {self.global_step}")


def main(folder):
    lightning.seed_everything(0)
    inputs = torch.randn(3200, 1)
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=devices,
        num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
        max_epochs=10,
        callbacks=[ModelCheckpoint(folder, save_last=True)],
        logger=False,
        enable_progress_bar=False,
    )
    loader = DataLoader(TensorDataset(inputs, inputs.sin()), batch_size=8)
    trainer.fit(Sine(), loader, ckpt_path="last")


if __name__ == "__main__":
    main(sys.argv[1])
