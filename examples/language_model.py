"""Fine-tune DistilGPT2 on sayings of all lengths, and report its perplexity per token.

    treadle train examples/language_model.py [--text FILE]

It needs `transformers`, and downloads the model (Hugging Face; Apache 2.0) once. The default text is from Debian's and
Ubuntu's `fortunes`, whose entries are separated by lines of one `%`. Any other file is read as paragraphs.
"""

import re
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle
from treadle.data import ByLength, Pad, split

FORTUNES = Path("/usr/share/games/fortunes/wisdom")


def build(
    text: Path = FORTUNES,
    name: str = "distilbert/distilgpt2",
    max_length: int = 128,
    max_tokens: int = 512,
    lr: float = 5e-5,
    epochs: int = 2,
    limit: int | None = None,
) -> treadle.Job:
    """Fine-tune a causal language model.

    Args:
        name: A model on Hugging Face's hub, or a folder.
        max_length: The tokens of an entry that are kept.
        max_tokens: In one batch, with its padding.
        limit: Use only this many entries, for a quick try.
    """
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    entries = dict.fromkeys(filter(None, map(str.strip, re.split(r"\n%?\n", text.read_text("utf-8")))))
    ended = [entry + tokenizer.eos_token for entry in entries][:limit]
    tokens = tokenizer(ended, truncation=True, max_length=max_length)["input_ids"]
    train_set, valid_set = split([{"input_ids": ids} for ids in tokens], 0.1)

    def loader(examples, shuffle):
        order = ByLength([len(each["input_ids"]) for each in examples], max_tokens=max_tokens, shuffle=shuffle)
        pad = Pad({"input_ids": tokenizer.eos_token_id}, mask="attention_mask")
        return treadle.Loader(examples, batch_sampler=order, collate_fn=pad)

    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)
    metrics = {"perplexity": treadle.metrics.Perplexity()}
    trainer = treadle.Trainer(model, optimizer, step=step, metrics=metrics, clip_norm=1.0)
    return treadle.Job(trainer, loader(train_set, True), loader(valid_set, False), epochs=epochs)


def step(model, batch):
    """The mask comes from lengths, so the real end token counts although it is also the padding."""
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return treadle.Output(model(**batch, labels=labels).loss, count=batch["attention_mask"][:, 1:].sum())
