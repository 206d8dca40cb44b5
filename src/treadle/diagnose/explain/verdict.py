"""A finding in words: what happened, why, how that was confirmed, and what to do."""

import math
from collections.abc import Iterator

from treadle.diagnose.explain.causes import Cause, Finding
from treadle.diagnose.explain.layers import Origin
from treadle.diagnose.explain.readings import Reading
from treadle.diagnose.explain.values import OddValue
from treadle.runs.fork import Fork
from treadle.training.step.forward import LossForward

_MOST_NAMED = 8

_CAUSES = {
    Cause.NON_FINITE_INPUT: ("a non-finite input", "Mend the value, or leave the example out."),
    Cause.NON_FINITE_TARGET: ("a non-finite target", "Mend the value, or leave the example out."),
    Cause.EXTREME_INPUT: ("an extreme input", "Check its units, and whether it is a code for a missing value."),
    Cause.EXTREME_TARGET: ("an extreme target", "Check its units, and whether it is a code for a missing value."),
    Cause.WRONG_LABEL: (
        "a wrong label, as far as the model can tell: its prediction is far from the target",
        "Look at the example. If the label is right, it is only a hard one.",
    ),
    Cause.LARGE_GRADIENT: ("an example with a usual loss and a very large gradient", "Set clip_norm."),
    Cause.BAD_BATCH: (
        "the batch as a whole, which could not be narrowed down to a few examples",
        "Look at that part of the data, and shuffle it if it is sorted.",
    ),
    Cause.NON_FINITE_GRADIENT: (
        "an operation with a non-finite gradient",
        "Keep it away from the point where it has none, as with (x + 1e-8).sqrt().",
    ),
    Cause.NON_FINITE_OUTPUT: (
        "an operation that makes a non-finite value from finite ones",
        "Look there for a log, a root or a division at or below zero, an exp, or a softmax over a fully masked row.",
    ),
    Cause.FP16_OVERFLOW: (
        "fp16 overflow, as fp16 ends at 65,504 and the same step is finite in fp32",
        'Use precision="bf16", or scale the values down.',
    ),
    Cause.LEARNING_RATE: (
        "a learning rate that is too high",
        "Lower the learning rate, warm it up, or set clip_norm.",
    ),
    Cause.NON_FINITE_UPDATE: (
        "an update that made the weights non-finite, from a gradient that was finite",
        "Check the optimizer's learning rate and eps, and any callback that changes the weights.",
    ),
}


def paragraphs_of(finding: Finding, asked: int) -> Iterator[str]:
    scene = finding.scene
    if finding.cause is None:
        yield f"Step {scene.step} was an ordinary one: {_numbers(finding, scene.reading)}. Nothing is to blame."
        if finding.hardest is not None:
            name, loss = finding.hardest
            yield f"The hardest is {name}, with a loss of about {loss:.2g}. A wrong label could look like that."
        return
    if scene.step != asked and not finding.blames_weights:
        yield f"The trouble at step {asked} began at step {scene.step}."
    phase = f' in the phase "{scene.phase.name}"' if scene.phase.name else ""
    what = f"At step {scene.step}{phase}, {_numbers(finding, scene.reading)}."
    if finding.cause is Cause.FP16_OVERFLOW and finding.origin == Origin() and math.isfinite(scene.reading.loss):
        yield f"{what} That is an fp16 overflow from too large a loss scale, which was then lowered. It did no harm."
        return
    cause, remedy = _CAUSES[finding.cause]
    yield f"{what} The cause is {cause}.{_where(finding.origin)}"
    yield from _culprits(finding)
    yield f"{_confirmation(finding)} {remedy}".strip()


def way_round(finding: Finding, fork: Fork) -> Iterator[str]:
    """How to go on."""
    arguments = f"{str(fork.run_dir)!r}, step={fork.step}"
    if fork.skip_batches:
        arguments += f", skip_batches={fork.skip_batches}"
    if finding.culprits:
        own = len(finding.scene.window.info.numbers)
        skipped = "that step's batch" if own == 1 else f"that step's {own} batches"
        if fork.skip_batches > own:
            skipped = f"all {fork.skip_batches:,} batches from there up to and including {skipped}"
        yield (
            f"To step round it, fork the run at step {fork.step} into a new directory. That skips {skipped}. "
            "An example that stays in the data comes again in the next epoch."
        )
    else:
        yield f"Once that is changed, fork the run at step {fork.step} into a new directory."
    yield f"  job.fit(run_dir=NEW, start_from=treadle.Fork({arguments}))"


def _numbers(finding: Finding, reading: Reading) -> str:
    levels = finding.scene.levels
    if not math.isfinite(reading.loss):
        return "the loss is not finite"
    if not math.isfinite(reading.norm):
        return f"the loss is {reading.loss:.4g}, but the gradient is not finite"
    if not reading.has_finite_tensors:
        return f"the loss is {reading.loss:.4g}, but a weight or a buffer is not finite"
    loss, norm = (f" (usually {level.usual:.4g})" if level.values else "" for level in (levels.loss, levels.norm))
    return f"the loss is {reading.loss:.4g}{loss} and the gradient norm {reading.norm:.4g}{norm}"


def _where(origin: Origin) -> str:
    if origin.operation is None:
        return "" if origin.layer is None else f' The first layer whose output is not finite is "{origin.layer}".'
    if origin.layer is not None and origin.is_in_layer:
        return f' The first gradient that is not finite comes from {origin.operation}, in the layer "{origin.layer}".'
    return f" The first gradient that is not finite comes from {origin.operation}, in the loss or the step function."


def _culprits(finding: Finding) -> Iterator[str]:
    if (batches := finding.batches) is None:
        return
    for place, odd in list(finding.culprits.items())[:_MOST_NAMED]:
        yield f"  {batches.name_of(place)}{_value(finding, odd)}"
    if len(finding.culprits) > _MOST_NAMED:
        yield f"  and {len(finding.culprits) - _MOST_NAMED:,} more"
    if batches.may_be_misnamed:
        yield "These names are right only if collate_fn and batch_transform keep the examples in their order."


def _value(finding: Finding, odd: OddValue | None) -> str:
    if odd is None:
        return ""
    field = odd.field if odd.column is None else f"column {odd.column} of {odd.field}"
    if odd.field == "batch[1]" and isinstance(finding.scene.phase.forward, LossForward):
        field = f"column {odd.column} of the target" if odd.column else "the target"
    names = getattr(getattr(finding.scene.run.config.train.data, "dataset", None), "feature_names", ())
    if odd.field == "batch[0]" and odd.column is not None and odd.column < len(names):
        field = f'the feature "{names[odd.column]}"'
    return f": {field} is {odd.value:.4g} in the batch"


def _confirmation(finding: Finding) -> str:
    if finding.without is not None:
        them = "it" if len(finding.culprits) == 1 else "them"
        return f"Confirmed: with the step made again without {them}, {_numbers(finding, finding.without)}."
    blame = "" if finding.culprits else "No example is to blame."
    if finding.control is None and finding.cause is Cause.LEARNING_RATE:
        return f"{blame} In the last few steps, the weights have grown to {finding.scene.growth:.0f} times their size."
    if finding.control is None:
        return blame
    then, now = finding.control
    control = f"the batch of step {then.window.info.step}, whose loss was {then.reading.loss:.4g}, has {now.loss:.4g}"
    if finding.cause is Cause.LEARNING_RATE:
        rate = (
            "" if finding.scene.last_rate is None else f" The last update had a rate of {finding.scene.last_rate:.4g}."
        )
        return f"{blame} With this step's weights, {control}.{rate}"
    return f"Confirmed: with the same weights, {control}."
