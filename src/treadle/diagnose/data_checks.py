"""Mistakes that show in a sample of the data: sorted labels, random validation data, leaks, suspect tables."""

import itertools
import math
import numbers
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from treadle.core.batch import fields_of, leaves_of
from treadle.core.digests import digest
from treadle.data.datasets.tables.table import Table, suspects_of
from treadle.data.protocol import walk, wrapped_by
from treadle.data.sources.clone import arguments_of
from treadle.diagnose.origins import shared_origins
from treadle.diagnose.random_tasks import is_random_by_design
from treadle.diagnose.samples import MOST_EXAMPLES, Sample
from treadle.training.mistakes.finding import Finding, some
from treadle.training.mistakes.loaders import is_in_order, leak
from treadle.training.mistakes.random_examples import ignores_index

_LABEL_FIELDS = ("label", "labels", "target", "targets", "y")
_CUT = "as when data that is sorted by label is cut in two. Use treadle.data.split(dataset, stratify=True)."
_ENDS = 128  # examples at each end of a dataset, where a slice that overlaps would show
_COMPARED = 4  # examples, to tell what their randomness is for
_PER_CLASS = 8  # with fewer examples to a value, values are amounts or identities, not classes


class ExampleSummary(NamedTuple):
    """What the checks keep of one example."""

    digest: bytes
    label: int | None
    values: tuple[float, ...]  # a few of its floats


Summaries = list[ExampleSummary]


def data_findings(train: Sample, valids: Sequence[Sample], *, has_targets: bool) -> Iterator[Finding]:
    """`has_targets` says that validation's loss is one of torch's, which compares predictions with targets."""
    yield from _suspect_tables([train, *valids])
    yield from _sorted_order(train)
    # Under one seed, two sets that make up their examples would make up the same ones.
    trained = _summaries(train, seed=2 if ignores_index(train.data) else 0) if valids else []
    for valid in valids:
        seen = _summaries(valid)
        yield from _random(valid, seen, has_targets)
        yield from shared_origins(train, valid)
        if not _are_lookups(train, valid):
            yield from _copies(train, trained, valid, seen)
        yield from _unseen_classes(trained, valid, seen)


def _suspect_tables(samples: Sequence[Sample]) -> Iterator[Finding]:
    """Report what the job's Tables warned of when they were read, with one finding for each code."""
    datasets = (part for sample in samples for part in walk(getattr(sample.data, "dataset", None), _datasets_in))
    suspects = dict.fromkeys(each for part in datasets if isinstance(part, Table) for each in suspects_of(part))
    for code in {suspect.code for suspect in suspects}:
        first, *others = (suspect for suspect in suspects if suspect.code == code)
        columns = list(dict.fromkeys(suspect.column for suspect in others if suspect.column != first.column))
        yield Finding(code, f"{first.message} The same holds for {some(columns)}." if columns else first.message)


def _datasets_in(data: Any) -> list[Any]:
    """The datasets directly inside one of torch's wrappers, or a wrapper of the user's own."""
    return wrapped_by(data) or [each for each in getattr(data, "__dict__", {}).values() if isinstance(each, Dataset)]


def _targets_of(batch: Any) -> Any:
    """The targets of a batch or an example: the second of a pair, or the field that is named like a target."""
    fields = fields_of(batch) or {}
    if isinstance(batch, list | tuple) and len(batch) == 2:
        return batch[1]
    return next((fields[name] for name in _LABEL_FIELDS if name in fields), None)


def _label_of(example: Any) -> int | None:
    label = _targets_of(example)
    if isinstance(label, Tensor | np.ndarray) and math.prod(label.shape) == 1:
        label = label.item()
    if isinstance(label, float) and label in (0, 1):
        return int(label)
    return int(label) if isinstance(label, numbers.Integral) else None


def _summaries(sample: Sample, seed: int = 0) -> Summaries:
    return sample.each(_spread(sample), _summarize, seed)


def _summarize(example: Any) -> ExampleSummary:
    arrays = (torch.as_tensor(leaf) for _, leaf in leaves_of(example) if _holds_floats(leaf))
    values = next(arrays, torch.empty(0)).flatten()
    return ExampleSummary(digest(example), _label_of(example), tuple(values[:: len(values) // 8 + 1].tolist()))


def _holds_floats(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return leaf.is_floating_point() and leaf.layout == torch.strided
    return isinstance(leaf, np.ndarray) and leaf.dtype in (np.float32, np.float64) and leaf.flags.carray


def _spread(sample: Sample) -> list[Any]:
    """The keys to read: random ones, alternating with those at the two ends of the dataset."""
    ends = [key for pair in zip(sample.keys[:_ENDS], sample.keys[::-1][:_ENDS], strict=True) for key in pair]
    turns = itertools.zip_longest(sample.drawn(min(sample.most, 4 * MOST_EXAMPLES)), ends)
    return list({repr(key): key for pair in turns for key in pair if key is not None}.values())


def _classes(labels: Sequence[int | None]) -> Counter[int | None] | None:
    """The count of each class, or None if the labels do not look like classes."""
    counts = Counter(labels)
    return None if None in counts or not 0 < len(counts) * _PER_CLASS <= len(labels) else counts


def _sorted_order(train: Sample) -> Iterator[Finding]:
    """Report training data in which neighbours share a label far more often than chance would have it."""
    if train.is_indexed and not is_in_order(train.data):
        return
    if train.is_indexed:
        places = np.random.default_rng(0).integers(max(len(train.keys) - 1, 1), size=MOST_EXAMPLES // 4).tolist()
        labels = train.each([key for at in dict.fromkeys(places) for key in train.keys[at : at + 2]], _label_of)
        neighbours = list(zip(labels[::2], labels[1::2], strict=False))
    else:
        labels = train.each((), _label_of)
        neighbours = list(itertools.pairwise(labels))
    if (counts := _classes(labels)) is None or (train.source.length or math.inf) < 2:
        return
    chance = sum((count / len(labels)) ** 2 for count in counts.values())
    expected = (1 - chance) * len(neighbours)
    differing = sum(a != b for a, b in neighbours)
    if expected >= 12 and differing < expected / 5:
        remedy = "Give its loader shuffle=True." if train.is_indexed else "Mix the classes within and across its files."
        yield Finding(
            "sorted-labels",
            f"train comes sorted by label: {1 - differing / len(neighbours):.0%} of neighbours share theirs, against "
            f"{chance:.0%} by chance. The model will forget each class as it meets the next. {remedy}",
        )


def _unseen_classes(trained: Summaries, valid: Sample, seen: Summaries) -> Iterator[Finding]:
    known = _classes([each.label for each in trained])
    unseen = [label for _, label, _ in seen if label is not None and label not in (known or ())]
    if known and len(known) > 1 and len(unseen) > max(len(seen) / 4, _PER_CLASS * len(set(unseen))):
        share = f"{len(unseen) / len(seen):.0%} of {valid.name}"
        yield Finding("sorted-labels", f"{share} is of classes that train lacks, such as {unseen[0]}, {_CUT}")
    elif known and len(seen) >= 2 * _PER_CLASS and len(only := {each.label for each in seen}) == 1:
        [label] = only
        if label is not None and len(known) > 1 and known[label] < len(trained) / 2:
            yield Finding("sorted-labels", f"all of {valid.name} is of the class {label}, {_CUT}")


def _random(valid: Sample, seen: Summaries, has_targets: bool) -> Iterator[Finding]:
    """Report validation data that is augmented. Drawing examples at random is not that, nor is a random task."""
    find_culprit = _augmenter_of_indexed if valid.is_indexed else _augmenter_of_iterable
    culprit = find_culprit(valid, seen, has_targets)
    if culprit:
        yield Finding(
            "valid-random",
            f"the {culprit} of {valid.name} gives other values when it is read with another seed, so its scores are "
            "those of augmented data. Keep random transforms for training; two splits of one dataset share its own.",
        )


def _augmenter_of_indexed(valid: Sample, seen: Summaries, has_targets: bool) -> str | None:
    """A collate_fn is never to blame: masking tokens there is the task itself."""
    keys = _spread(valid)[: min(len(seen), 64)]
    again = valid.each(keys, digest, seed=1)
    if any(now != before.digest for now, before in zip(again, seen, strict=False)):
        is_meant = ignores_index(valid.data) or _is_task(valid, keys[:_COMPARED], has_targets)
        return None if is_meant else "dataset"
    if arguments_of(valid.data).get("batch_transform") is None:
        return None
    first, second = _read_twice(valid, keys)
    if digest(first) == digest(second) or len(set(map(digest, _read_twice(valid, keys, batch_transform=None)))) > 1:
        return None
    return None if is_random_by_design(first, second, has_targets=has_targets) else "batch_transform"


def _augmenter_of_iterable(valid: Sample, seen: Summaries, has_targets: bool) -> str | None:
    """Its order may be random, so two readings can be compared only if each covers all of it."""
    again = _summaries(valid, seed=1)
    first, second = ({each.digest for each in reading} for reading in (seen, again))
    is_complete = len(seen) < valid.most
    if not (is_complete and len(first) == len(second) and len(first & second) < 0.9 * len(first)):
        return None
    has_other_labels = Counter(each.label for each in seen) != Counter(each.label for each in again)
    is_plain_text = all(each.label is None and not each.values for each in seen)
    return None if has_other_labels or is_plain_text or _is_task(valid, (), has_targets) else "data"


def _is_task(valid: Sample, keys: Sequence[Any], has_targets: bool) -> bool:
    readings = (valid.each(keys, lambda example: example, seed, most=_COMPARED) for seed in (0, 1))
    return any(is_random_by_design(*pair, has_targets=has_targets) for pair in zip(*readings, strict=False))


def _read_twice(sample: Sample, keys: list[Any], **changes: Any) -> list[Any]:
    """One batch, under two seeds."""
    return [next(sample.read(keys, len(keys), seed=seed, **changes))[0] for seed in (0, 1)]


def _are_lookups(train: Sample, valid: Sample) -> bool:
    """Whether the examples are only numbers, which each loader's collate_fn looks up in its own way."""
    if not (train.is_indexed and valid.is_indexed) or train.data.collate_fn is valid.data.collate_fn:
        return False
    return all(valid.each(valid.drawn(_COMPARED), lambda example: isinstance(example, numbers.Integral)))


def _copies(train: Sample, trained: Summaries, valid: Sample, seen: Summaries) -> Iterator[Finding]:
    """Report validation examples that train also has, beyond the chance rate that train's own duplicates suggest."""
    ours, theirs = Counter(each.digest for each in trained), Counter(each.digest for each in seen)
    shared = sum(count for each, count in theirs.items() if ours[each] == 1)
    by_chance = len(seen) * 2 * sum(count == 2 for count in ours.values()) / max(len(trained), 1)
    if _are_measurements(trained):  # these never recur by chance, so train's own duplicates are from oversampling
        # Leave out placeholders, such as a row of zeros or of NaNs, which do recur.
        shared = sum(each.digest in ours and len({*filter(math.isfinite, each.values)}) > 1 for each in seen)
        by_chance = 0
    coverage = len(trained) / max(len(train.keys), len(trained), 1)
    if shared >= 2 * by_chance + 3 * math.sqrt(by_chance) + 3 and shared >= 0.01 * coverage * len(seen):
        among = f"the {len(trained):,} that were read of train" if coverage < 1 else "those of train"
        yield leak(f"{shared:,} of {len(seen):,} examples of {valid.name} are copies of {among}")


def _are_measurements(seen: Summaries) -> bool:
    """Whether the examples hold continuous values: at least two of their floats are nearly unique to each."""
    distinct = {each.digest: each.values for each in seen}.values()
    telling = [len(set(column)) > 0.9 * len(distinct) for column in zip(*distinct, strict=False)]
    return len(distinct) >= 30 and sum(telling) >= 2
