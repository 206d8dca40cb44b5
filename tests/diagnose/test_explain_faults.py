"""Planted faults, for which `explain` must name the example, the cause and the layer."""

import functools

import pytest
from torch import nn

from tests.diagnose.faults import (
    INF,
    NAN,
    STEP,
    Log,
    Root,
    amounts,
    explained,
    images,
    index_at,
    input_of,
    job_of,
    noisy,
    rate_times,
    table,
    target_of,
    tokens,
    wrong_label,
)

ZERO, FP16 = input_of(0, everywhere=True), {"precision": "fp16"}


def fault(problem, plant=None, *, cause, at=None, **options):
    return functools.partial(job_of, problem, plant, **options), cause, at


def root_after_linear():
    return nn.Sequential(nn.Linear(6, 6, bias=False), Root())


def root_after_convolution():
    return nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), Root())


OF_AN_EXAMPLE = {
    "table, NaN": fault(table, input_of(NAN), cause="non-finite input", at="0"),
    "table, infinity": fault(amounts, input_of(INF), cause="non-finite input", at="0"),
    "table, NaN target": fault(amounts, target_of(NAN), cause="non-finite target", at="loss_fn"),
    "table, extreme input": fault(amounts, input_of(1e4), cause="extreme input"),
    "table, extreme input that overflows": fault(amounts, input_of(1e30), cause="extreme input", at="loss_fn"),
    "table, extreme input, NaN later": fault(amounts, input_of(1e4), sgd=0.05, cause="extreme input"),
    "table, extreme target": fault(amounts, target_of(-999), cause="extreme target"),
    "table, extreme target, NaN later": fault(amounts, target_of(1e6), sgd=0.05, cause="extreme target"),
    "table, wrong label": fault(table, wrong_label, cause="wrong label"),
    "table, root of zero": fault(table, ZERO, layer=(0, root_after_linear), cause="non-finite gradient", at="0.1"),
    "table, log below zero": fault(amounts, input_of(-9), layer=(0, Log), cause="non-finite output", at="0"),
    "table, fp16": fault(table, input_of(1e5), trainer=FP16, cause="fp16 overflow", at="0"),
    "images, NaN": fault(images, input_of(NAN), cause="non-finite input", at="0"),
    "images, not scaled": fault(images, input_of(255, everywhere=True), cause="extreme input"),
    "images, BatchNorm's variance overflows": fault(images, input_of(1e25), cause="extreme input"),
    "images, wrong label": fault(images, wrong_label, cause="wrong label"),
    "images, black": fault(images, ZERO, layer=(0, root_after_convolution), cause="non-finite gradient", at="0.1"),
    "tokens, wrong labels": fault(tokens, wrong_label, cause="wrong label"),
    "tokens, all masked": fault(functools.partial(tokens, pool=True), ZERO, cause="non-finite output", at="pool"),
    "tokens, root": fault(functools.partial(tokens, root=True), ZERO, cause="non-finite gradient", at="root"),
}
OF_THE_RATE = {
    "table, from the start": functools.partial(job_of, amounts, sgd=3.0),
    "table, raised": functools.partial(job_of, amounts, sgd=0.05, trainer=rate_times(30)),
    "table, raised with Adam": functools.partial(job_of, table, trainer=rate_times(300)),
    "table, raised in fp16": functools.partial(job_of, amounts, sgd=0.05, trainer=rate_times(3000, step=30) | FP16),
    "table, overflow at once": functools.partial(job_of, amounts, sgd=0.05, trainer=rate_times(1e30)),
    "images": functools.partial(job_of, noisy(images), trainer=rate_times(300)),
    "tokens": functools.partial(job_of, noisy(tokens), trainer=rate_times(100)),
}


QUICK = ("table, NaN", "table, extreme input, NaN later", "images, wrong label", "tokens, root")


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in OF_AN_EXAMPLE])
def test_the_example_at_fault_is_named(name):
    build, cause, layer = OF_AN_EXAMPLE[name]
    result = explained(build, STEP if cause == "wrong label" else None)
    assert (result.reproduced, result.step, result.cause) == (True, STEP, cause)
    assert (result.examples, result.layer) == ([index_at()], layer)
    assert f"example {index_at()}" in str(result)


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_THE_RATE)
def test_no_example_is_blamed_for_a_rate_that_is_too_high(name):
    result = explained(OF_THE_RATE[name])
    assert (result.reproduced, result.cause, result.examples) == (True, "learning rate too high", [])
    assert (result.fork.step, result.fork.skip_batches) == (0 if "start" in name else 20, 0)
