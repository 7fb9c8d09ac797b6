"""Writes a tokenizer and a text for torchtitan's debug model, since its wheel has neither."""

import json
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = [str(number) for number in range(100)]

for folder in ("assets/tokenizer", "assets/text"):
    Path(folder).mkdir(parents=True, exist_ok=True)

tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}))
tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer.save("assets/tokenizer/tokenizer.json")

rows = (json.dumps({"text": " ".join(WORDS[start:] + WORDS[:start])}) for start in range(100))
Path("assets/text/train.jsonl").write_text("\n".join(rows))
