"""The model, files and command behind tests/data/30c1d93/evaluation.json."""

import json
from pathlib import Path

import torch
from tiny_models import tiny
from word_model import word_tokenizer, words

COMMAND = (
    "evaluate --model model --task passkey perplexity questions.jsonl --policy snapkv "
    "--budget 50% --tokens 72 --samples 1 --scored-tokens 8 --text text --max-new-tokens 4 "
    "--device cpu"
).split()


def prepare():
    """In the working folder. The weights follow no random generator, whose stream may change."""
    model = tiny("llama", num_hidden_layers=1)
    for _, weight in model.named_parameters():
        steps = torch.arange(weight.numel()) ** 2 % 127
        weight.data = ((steps - 63) / 128).view(weight.shape)
    model.save_pretrained("model")
    word_tokenizer().save_pretrained("model")
    Path("text").write_text(words(11 * i % 79 for i in range(100)))
    # Release 0.1.0 found the answer 5 in -5 too.
    line = {"context": f"{words(range(60))} -5 w3 5", "question": "w1", "answer": "5"}
    Path("questions.jsonl").write_text(json.dumps(line))
