"""Causal language models: `transformers.Trainer` with padded labels and accumulation, peft's LoRA, and DPO."""

from functools import partial

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import treadle
from tests.conformance.harness import (
    QUIET,
    Shuffled,
    draw_as_treadle,
    epoch_of,
    plain_step,
    promises,
    shuffled,
    weights_of,
)
from tests.helpers import assert_close, assert_equal
from treadle.data import Pad

EPOCHS, TEXTS, BATCH_SIZE, ACCUMULATE = 2, 21, 2, 4
BATCHES, STEPS = 11, 6  # an epoch ends on a short batch, in a short step
LR, EPSILON, WEIGHT_DECAY = 0.01, 1e-5, 0.1  # with Adam's usual epsilon, rounding decides where a tiny gradient leads
PAD = Pad({"input_ids": 0, "labels": -100}, mask="attention_mask")


def pretrained_llama():
    """Through `from_pretrained`, which leaves a model in eval mode."""
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        attention_dropout=0.1,
        initializer_range=0.2,
        use_cache=False,
    )
    transformers.LlamaForCausalLM(config).save_pretrained("llama")
    return transformers.AutoModelForCausalLM.from_pretrained("llama")


def texts(size):
    """Of very different lengths, each with a prompt that is not scored."""
    examples = []
    for _ in range(size):
        length = int(torch.randint(4, 24, ()))
        tokens = (torch.randint(32, ()) + torch.arange(length)) % 32
        examples.append({"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(length) < 2, -100)})
    return examples


def model_and_texts(lora):
    treadle.seed(0)
    model = pretrained_llama()
    if lora:
        model.activation_checkpointing_enable()
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    return model, texts(TEXTS), texts(5)


def counted_step(model, batch):
    return treadle.Output(model(**batch).loss, count=(batch["labels"][:, 1:] != -100).sum())


def job(*callbacks, lora, step=counted_step):
    model, train_set, valid_set = model_and_texts(lora)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [parameter for parameter in trained if parameter.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=LR, eps=EPSILON)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, STEPS)
    trainer = treadle.Trainer(
        model,
        optimizer,
        step=step,
        scheduler=treadle.per_step(scheduler),
        accumulate=ACCUMULATE,
        clip_norm=1.0,
        callbacks=callbacks,
        **QUIET,
    )
    train = treadle.Loader(train_set, BATCH_SIZE, sampler=Shuffled(train_set), collate_fn=PAD)
    return treadle.Job(trainer, train, treadle.Loader(valid_set, 2, collate_fn=PAD), epochs=EPOCHS, best=None)


class TheirTrainer(transformers.Trainer):
    """Only the order of the examples and the seeds of dropout are changed."""

    batches_done = 0

    def _get_train_sampler(self, dataset):
        return Shuffled(dataset)

    def training_step(self, *args, **kwargs):
        draw_as_treadle(*divmod(self.batches_done, BATCHES))
        self.batches_done += 1
        return super().training_step(*args, **kwargs)


def their_trainer(lora):
    model, train_set, valid_set = model_and_texts(lora)
    arguments = transformers.TrainingArguments(
        "theirs",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=ACCUMULATE,
        learning_rate=LR,
        adam_epsilon=EPSILON,
        weight_decay=WEIGHT_DECAY,
        warmup_steps=2,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    return TheirTrainer(model, arguments, data_collator=PAD, train_dataset=train_set, eval_dataset=valid_set)


def forwards_in_training(model):
    """A list that grows by one whenever the first block's attention runs with gradients."""
    calls = []
    attention = next(part for name, part in model.named_modules() if name.endswith("layers.0.self_attn"))
    attention.register_forward_pre_hook(lambda *_: calls.append(1) if torch.is_grad_enabled() else None)
    return calls


def distance(model, other):
    return max((a - b).abs().max().item() for a, b in zip(model.parameters(), other.parameters(), strict=True))


ROUNDING = 1e-5
fine_tunes = pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])


@fine_tunes
def test_a_fine_tune_gives_the_weights_of_transformers_trainer(lora):
    theirs = their_trainer(lora)
    their_forwards = forwards_in_training(theirs.model)
    theirs.train()

    ours = job(lora=lora)
    our_forwards = forwards_in_training(ours.trainer.model)
    history = ours.fit()

    assert history["step"][-1] == theirs.state.global_step == STEPS
    assert distance(ours.trainer.model, theirs.model) < ROUNDING
    assert len(our_forwards) == len(their_forwards) == EPOCHS * BATCHES * (2 if lora else 1)
    whole_set = theirs.model.eval()(**PAD(theirs.eval_dataset))
    assert_close(history["valid_loss"][-1], whole_set.loss.item())


def test_lora_on_a_pretrained_model_recomputes_its_blocks_and_drops_out():
    model, train_set, _ = model_and_texts(lora=True)
    block = model.base_model.model.model.layers[0]
    assert not block.training, "from_pretrained must leave it in eval mode"
    modes = []
    block.self_attn.register_forward_pre_hook(lambda attention, _: modes.append(attention.training))

    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    trainer = treadle.Trainer(model, optimizer, step=counted_step, **QUIET)
    trainer.fit(shuffled(train_set, BATCH_SIZE, collate_fn=PAD), steps=4)
    assert modes == [True] * 8


def test_batches_weighted_by_examples_give_other_weights_and_a_warning():
    theirs = their_trainer(lora=False)
    theirs.train()
    ours = job(lora=False, step=lambda model, batch: model(**batch).loss)
    assert [finding.code for finding in treadle.check(ours, seconds=600).findings] == ["uncounted-padding"]
    with pytest.warns(treadle.TreadleWarning, match="uncounted-padding"):
        ours.fit()
    assert distance(ours.trainer.model, theirs.model) > 100 * ROUNDING


@promises
@fine_tunes
def test_a_fine_tune(lora, promise):
    promise(partial(job, lora=lora))


class Preferences:
    """Direct preference optimization. The reference model is frozen and in eval mode, in the model or outside it."""

    def __init__(self, reference_is_inside):
        treadle.seed(0)
        self.policy = pretrained_llama().train()
        self.reference = transformers.AutoModelForCausalLM.from_pretrained("llama").requires_grad_(False)
        both = nn.ModuleDict({"policy": self.policy, "reference": self.reference})
        self.model = both if reference_is_inside else self.policy
        self.optimizer = torch.optim.AdamW(self.policy.parameters(), lr=0.003)
        self.train = shuffled(self.pairs(12), 4)
        self.valid = treadle.Loader(self.pairs(4), 4)

    @staticmethod
    def pairs(size):
        return torch.utils.data.TensorDataset(torch.randint(16, (size, 6)), torch.randint(16, 32, (size, 6)))

    def step(self, model, batch):
        chosen, rejected = (log_likelihood(self.policy, each) - log_likelihood(self.reference, each) for each in batch)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def log_likelihood(model, tokens):
    logits = model(tokens).logits[:, :-1]
    return -F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="none").sum(1)


def dpo_job(*callbacks, reference_is_inside):
    parts = Preferences(reference_is_inside)
    trainer = treadle.Trainer(parts.model, parts.optimizer, step=parts.step, callbacks=callbacks, **QUIET)
    return treadle.Job(trainer, parts.train, parts.valid, epochs=2, best=None)


references = pytest.mark.parametrize("reference_is_inside", [False, True], ids=["outside", "inside"])


@references
def test_dpo_equals_a_plain_loop(reference_is_inside):
    parts = Preferences(reference_is_inside)
    for epoch in range(2):
        for batch in epoch_of(parts.train, epoch):
            plain_step(parts.optimizer, parts.step(parts.model, batch))

    ours = dpo_job(reference_is_inside=reference_is_inside)
    ours.fit()
    assert_equal(weights_of(ours.trainer.model), weights_of(parts.model))


@promises
@references
def test_dpo(reference_is_inside, promise):
    promise(partial(dpo_job, reference_is_inside=reference_is_inside))
