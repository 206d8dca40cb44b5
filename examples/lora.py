"""Fine-tune DistilGPT2 with LoRA, gradient checkpointing and gradient accumulation, and save the adapter.

    treadle train examples/lora.py [--text FILE] [--name MODEL]

It needs `transformers` and `peft`, and downloads the model (Hugging Face; Apache 2.0) once. The default text is from
Debian's and Ubuntu's `fortunes`, whose entries are separated by lines of one `%`. Any other file is read as paragraphs.
To use the result: `peft.AutoPeftModelForCausalLM.from_pretrained("runs/lora-adapter")`.
"""

import math
import re
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import treadle
from treadle.data import Pad, split


def build(
    text: Path = Path("/usr/share/games/fortunes/wisdom"),
    name: str = "distilbert/distilgpt2",
    adapter: Path = Path("runs/lora-adapter"),
    lora_rank: int = 8,
    max_length: int = 128,
    batch_size: int = 4,
    accumulate: int = 4,
    lr: float = 1e-3,
    epochs: int = 2,
) -> treadle.Job:
    """Train low-rank adapters on a causal language model.

    Args:
        name: A model on Hugging Face's hub, or a folder.
        adapter: The folder that the best adapter and the tokenizer are saved to.
        max_length: The tokens of an entry that are kept.
        accumulate: The batches in one step.
    """
    tokenizer = AutoTokenizer.from_pretrained(name)
    entries = dict.fromkeys(filter(None, map(str.strip, re.split(r"\n%?\n", text.read_text("utf-8")))))
    tokens = tokenizer([entry + tokenizer.eos_token for entry in entries], truncation=True, max_length=max_length)
    train_set, valid_set = split([{"input_ids": ids, "labels": ids} for ids in tokens["input_ids"]], 0.1)
    pad = Pad({"input_ids": tokenizer.eos_token_id, "labels": -100}, mask="attention_mask")
    train = treadle.Loader(train_set, batch_size, shuffle=True, collate_fn=pad)
    valid = treadle.Loader(valid_set, batch_size, collate_fn=pad)

    model = AutoModelForCausalLM.from_pretrained(name)
    model.activation_checkpointing_enable()  # gradient_checkpointing_enable in older transformers
    config = LoraConfig(
        task_type="CAUSAL_LM", r=lora_rank, lora_alpha=2 * lora_rank, lora_dropout=0.05, target_modules="all-linear"
    )
    model = get_peft_model(model, config)

    steps = epochs * math.ceil(len(train) / (accumulate * treadle.ranks()))
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=lr)
    trainer = treadle.Trainer(
        model,
        optimizer,
        step=step,
        scheduler=treadle.per_step(get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)),
        accumulate=accumulate,
        clip_norm=1.0,
        metrics={"perplexity": treadle.metrics.Perplexity()},
        callbacks=[SaveAdapter(adapter, tokenizer)],
    )
    return treadle.Job(trainer, train, valid, epochs=epochs, save_frozen=False)  # checkpoints hold only the adapters


def step(model, batch):
    """The loss is a mean over the labels that are not padding, less each text's first, which nothing predicts."""
    loss = model(**batch, use_cache=False).loss
    return treadle.Output(loss, count=(batch["labels"][:, 1:] != -100).sum())


class SaveAdapter:
    def __init__(self, folder, tokenizer):
        self.folder = folder
        self.tokenizer = tokenizer

    def on_end(self, trainer, record):
        if record["status"] in ("finished", "stopped early") and treadle.rank() == 0:
            trainer.model.save_pretrained(self.folder)
            self.tokenizer.save_pretrained(self.folder)
