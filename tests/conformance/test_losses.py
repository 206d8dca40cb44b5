"""Every loss that torch has: batches of unequal size make the update and the loss of one joined batch.

The cases are generated from torch, so a new loss fails here until Treadle counts it.
"""

import functools
import inspect
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import treadle
from tests.helpers import on_purpose, trainer_for

pytestmark = [
    on_purpose("softmax-twice"),
    pytest.mark.filterwarnings(
        "ignore:reduction. 'mean' divides",
        "ignore:size_average and reduce",
        "ignore:.*NLLLoss2d",
        "ignore:Using a target size",
    ),
]

CLASSES = 4
ROWS = (1, 5, 3)  # of each batch, which is one example: a text, whose tokens are the rows


def reduces(function):
    return "reduction" in inspect.signature(function).parameters


MODULES = {
    name: kind
    for name, kind in vars(nn).items()
    if inspect.isclass(kind) and issubclass(kind, nn.Module) and reduces(kind.__init__)
}
FUNCTIONS = {
    name: each for name, each in vars(F).items() if inspect.isfunction(each) and name[0] != "_" and reduces(each)
}


def needed(name):
    """The arguments that a loss must be called with."""
    parameters = inspect.signature(FUNCTIONS.get(name) or MODULES[name].forward).parameters.values()
    return [each.name for each in parameters if each.default is each.empty and each.name != "self"]


PAIRED = [name for name in MODULES | FUNCTIONS if len(needed(name)) == 2]


def labels(rows):
    return (torch.arange(rows) * 3 + rows) % CLASSES  # the batch of one row has the label 1


def probabilities(rows):
    return torch.rand(rows, CLASSES).softmax(1)


def signs(rows):
    return torch.randn(rows, CLASSES).sign()


def label_lists(rows):
    return torch.stack([labels(rows), (labels(rows) + 1) % CLASSES, *torch.full((CLASSES - 2, rows), -1)], 1)


def options_of(name):
    """Every combination of the arguments that bear on what a loss divides by."""
    parameters = inspect.signature(FUNCTIONS.get(name) or MODULES[name].__init__).parameters
    weights = torch.tensor([1.0, 5.0, 0.2, 2.0])
    choices = {
        "reduction": ["mean", "sum", *(["batchmean"] if name in ("KLDivLoss", "kl_div") else [])],
        "weight": [None] if name in ("mse_loss", "l1_loss", "huber_loss") else [None, weights],  # theirs fits one shape
        "pos_weight": [None, weights],
        "ignore_index": [None, 1],
        "label_smoothing": [None, 0.1],
        "size_average": [None, False],
    }
    choices = {key: values for key, values in choices.items() if key in parameters}
    for values in itertools.product(*choices.values()):
        yield {key: value for key, value in zip(choices, values, strict=True) if value is not None}


def loss_of(name, **options):
    if name in FUNCTIONS:
        return functools.partial(FUNCTIONS[name], **options)
    sizes = {"in_features": CLASSES, "num_classes": CLASSES}
    parameters = inspect.signature(MODULES[name]).parameters
    return MODULES[name](**{key: size for key, size in sizes.items() if key in parameters}, **options)


def accepts(loss_fn, make_targets):
    try:
        loss = loss_fn(torch.rand(7, CLASSES, requires_grad=True), make_targets(7))
        loss.backward()
    except (RuntimeError, ValueError, TypeError):
        return False
    return bool(loss.isfinite())


def sums(loss_fn, make_targets):
    """Whether giving every row twice doubles the loss. Torch's older arguments can overrule `reduction`."""
    rows = torch.rand(7, CLASSES), make_targets(7)
    return bool(loss_fn(*(torch.cat([each, each]) for each in rows)) / loss_fn(*rows) > 1.5)


def assert_as_one_batch(loss_fn, make_targets, *, is_sum=False, plain=None):
    model = nn.Sequential(nn.Linear(3, CLASSES), nn.Softplus(), nn.Softsign())  # from 0 to 1, as BCE needs
    texts = [(torch.randn(rows, 3), make_targets(rows)) for rows in ROWS]
    joined = [torch.cat(field) for field in zip(*texts, strict=True)]
    loss = (plain or loss_fn)(model(joined[0]), joined[1])
    expected = [p - g for p, g in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True)]

    trainer = trainer_for(model, loss_fn, accumulate=len(texts))
    for parameter in getattr(loss_fn, "parameters", list)():
        parameter.requires_grad_(False)
    loader = treadle.Loader(texts, 1, collate_fn=lambda one: one[0])
    whole = treadle.Loader(texts, len(texts), collate_fn=lambda _: joined)
    reported = trainer.evaluate(whole)["loss"] if is_sum else loss.item()
    assert trainer.evaluate(loader)["loss"] == pytest.approx(reported, rel=1e-5)
    assert trainer.fit(loader, epochs=1)["train_loss"] == [pytest.approx(reported, rel=1e-5)]
    torch.testing.assert_close(list(model.parameters()), expected)


def test_torchs_losses_are_found():
    assert {"KLDivLoss", "kl_div", "MultiMarginLoss", "hinge_embedding_loss"} < set(PAIRED)
    assert {"CTCLoss", "gaussian_nll_loss"} < (MODULES | FUNCTIONS).keys() - set(PAIRED)


@pytest.mark.parametrize("name", PAIRED)
@on_purpose("label-range")
def test_unequal_batches_are_as_one(name):
    for options in options_of(name):
        kinds = [
            make for make in (labels, probabilities, signs, label_lists) if accepts(loss_of(name, **options), make)
        ]
        assert kinds, options
        for make_targets in kinds:
            loss_fn = loss_of(name, **options)
            assert_as_one_batch(loss_fn, make_targets, is_sum=sums(loss_fn, make_targets))


@pytest.mark.parametrize("name", PAIRED)
def test_no_reduction_is_refused(name):
    with pytest.raises(treadle.ConfigError, match='reduction="none"'):
        trainer_for(nn.Linear(1, 1), loss_of(name, reduction="none"))


@pytest.mark.parametrize("name", [name for name in MODULES | FUNCTIONS if name not in PAIRED])
def test_a_loss_of_more_arguments_is_refused(name):
    with pytest.raises(treadle.ConfigError, match=r"\(preds, targets\)"):
        trainer_for(nn.Linear(1, 1), loss_of(name))


@pytest.mark.parametrize(
    "loss_fn",
    [
        functools.partial(F.gaussian_nll_loss, var=0.5),
        functools.partial(nn.GaussianNLLLoss(), var=0.5),
        functools.partial(F.margin_ranking_loss, target=torch.ones(1, 1)),
        functools.partial(F.cosine_embedding_loss, target=torch.ones(1)),
        functools.partial(F.triplet_margin_loss, negative=torch.ones(1, CLASSES)),
        functools.partial(nn.TripletMarginWithDistanceLoss(), negative=torch.ones(1, CLASSES)),
    ],
)
def test_a_third_argument_may_be_fixed(loss_fn):
    assert_as_one_batch(loss_fn, probabilities)


compiled = functools.partial(torch.compile, backend="eager")
WRAPPERS = {
    "compiled module": lambda **options: compiled(nn.CrossEntropyLoss(**options)),
    "compiled partial": lambda **options: compiled(functools.partial(F.cross_entropy, **options)),
    "partial of compiled": lambda **options: functools.partial(compiled(F.cross_entropy), **options),
    "partial of module": lambda **options: functools.partial(nn.CrossEntropyLoss(**options)),
    "forward": lambda **options: nn.CrossEntropyLoss(**options).forward,
    "scripted": lambda **options: torch.jit.script(nn.CrossEntropyLoss(**options)),
    "data parallel": lambda **options: nn.DataParallel(nn.CrossEntropyLoss(**options)),
    "autocast": lambda **options: torch.autocast("cpu", enabled=False)(nn.CrossEntropyLoss(**options).forward),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_wrapped_loss_is_counted_as_the_plain_one(wrapper, reduction):
    options = {"weight": torch.tensor([1.0, 5.0, 0.2, 2.0]), "ignore_index": 0, "reduction": reduction}
    torch.compiler.reset()
    plain = nn.CrossEntropyLoss(**options)
    assert_as_one_batch(WRAPPERS[wrapper](**options), labels, is_sum=reduction == "sum", plain=plain)
