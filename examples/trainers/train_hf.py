"""A tiny GPT-2 learns to count, under Hugging Face's Trainer."""

import sys
from pathlib import Path

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

TOKENS, LENGTH = 64, 16


def newest_checkpoint(folder):
    """`resume_from_checkpoint=True` fails if there is none, or if the newest is half written."""
    # Trainer writes this file last.
    whole = [state.parent for state in Path(folder).glob("checkpoint-*/trainer_state.json")]
    return max(whole, key=lambda path: int(path.name.removeprefix("checkpoint-")), default=None)


def main(folder):
    args = TrainingArguments(
        output_dir=folder,
        max_steps=200,
        learning_rate=3e-3,
        logging_steps=10,
        save_steps=50,
        save_total_limit=2,
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
    )
    set_seed(args.seed)
    config = GPT2Config(
        vocab_size=TOKENS, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    rows = (torch.arange(1024)[:, None] + torch.arange(LENGTH)) % TOKENS
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(GPT2LMHeadModel(config), args, train_dataset=dataset)
    trainer.add_callback(Announce)
    trainer.train(resume_from_checkpoint=newest_checkpoint(folder))


class Announce(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        print(f"rank {args.process_index} of {args.world_size} starts at step {state.global_step}")

    def on_train_end(self, args, state, control, **_):
        print(f"rank {args.process_index} of {args.world_size} ends at step {state.global_step}")


if __name__ == "__main__":
    main(sys.argv[1])
