"""An ordinary Trainer or Lightning job, which resumes by itself and notes when it takes each step.

Usage: framework_job.py (trainer | lightning) FOLDER
"""

import os
import sys
import time
from pathlib import Path

import torch

FOLDER = Path(sys.argv[2])
STEP_SECONDS = 0.1  # of waiting, as for a GPU
SAVE_STEPS = 10


def note_step(step):
    with (FOLDER / f"rank{os.environ['RANK']}.steps").open("a") as file:
        print(os.getpid(), step, time.time(), file=file)
    time.sleep(STEP_SECONDS)


def with_trainer():
    from transformers import (
        GPT2Config,
        GPT2LMHeadModel,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    class Note(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            note_step(state.global_step)

    args = TrainingArguments(
        output_dir=FOLDER,
        max_steps=10**6,
        save_steps=SAVE_STEPS,
        disable_tqdm=True,
        use_cpu=True,
        ddp_find_unused_parameters=False,
    )
    config = GPT2Config(
        vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    rows = (torch.arange(1024)[:, None] + torch.arange(16)) % 64
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    saved = [state.parent for state in FOLDER.glob("checkpoint-*/trainer_state.json")]
    newest = max(saved, key=lambda path: int(path.name.partition("-")[2]), default=None)
    trainer = Trainer(GPT2LMHeadModel(config), args, train_dataset=dataset, callbacks=[Note])
    trainer.train(resume_from_checkpoint=newest)


def with_lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return (self.net(batch) - batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_train_batch_end(self, *_):
            note_step(self.global_step)

    trainer = lightning.Trainer(
        strategy="ddp",
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        max_epochs=-1,
        callbacks=[ModelCheckpoint(FOLDER, save_last=True, every_n_train_steps=SAVE_STEPS)],
        logger=False,
        enable_progress_bar=False,
    )
    loader = torch.utils.data.DataLoader(torch.randn(1024, 1), batch_size=8)
    trainer.fit(Line(), loader, ckpt_path="last")


{"trainer": with_trainer, "lightning": with_lightning}[sys.argv[1]]()
