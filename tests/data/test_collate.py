import collections
import dataclasses
import random

import numpy as np
import pytest
import torch
from torch import tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import treadle
from tests.helpers import assert_equal
from treadle import Loader
from treadle.data import Pad, Ragged

T, F = True, False
Named = collections.namedtuple("Named", "tokens label")


@dataclasses.dataclass(frozen=True)
class Example:
    tokens: object
    label: int
    mask: object = None


def batch_of(examples, collate_fn=None, **options):
    return next(iter(Loader(examples, len(examples), collate_fn=collate_fn, **options)))


def test_each_field_has_its_pad_value_and_the_mask_comes_from_lengths():
    end = 0  # which is also the pad token
    examples = [{"ids": [5, 6, end], "labels": [6, end], "name": "a"}, {"ids": [end], "labels": [], "name": "b"}]
    expected = {
        "ids": tensor([[5, 6, 0], [0, 0, 0]]),
        "labels": tensor([[6, 0], [-100, -100]]),
        "name": ["a", "b"],
        "attention_mask": tensor([[T, T, T], [T, F, F]]),
    }
    assert_equal(batch_of(examples, Pad({"ids": end, "labels": -100}, mask="attention_mask"), num_workers=1), expected)


def test_padding_on_the_left_to_a_multiple():
    batch = batch_of([([1], 7), ([2, 3, 4], 8)], Pad({0: 9}, side="left", multiple_of=4))
    assert_equal(batch, [tensor([[9, 9, 9, 1], [9, 2, 3, 4]]), tensor([7, 8]), tensor([[F, F, F, T], [F, T, T, T]])])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_padding_agrees_with_torchs(side, dim):
    for _ in range(10):
        rows = [torch.randn(random.randrange(5), 2, 3) for _ in range(4)]
        expected = pad_sequence(rows, True, 0.5, side).movedim(1, dim % 3 + 1)
        assert_equal(Pad(0.5, mask=None, side=side, dim=dim)([row.movedim(0, dim).numpy() for row in rows]), expected)


def test_several_masks_at_any_depth_beside_a_ragged_field():
    examples = [{"in": {"ids": [1]}, "out": [1, 2], "raw": [1]}, {"in": {"ids": [2, 3]}, "out": [3], "raw": []}]
    batch = batch_of(examples, Pad({"in.ids": 0, "out": 0}, mask={"in.ids": "m", "out": "n"}, ragged="raw"))
    assert_equal([batch["in"]["m"], batch["n"]], [tensor([[T, F], [T, T]]), tensor([[T, T], [T, F]])])
    assert batch["raw"] == [[1], []]


def test_a_tokenizers_batch_keeps_its_class_and_its_own_zeros():
    from transformers import BatchEncoding

    examples = [
        BatchEncoding({"input_ids": ids, "attention_mask": mask}) for ids, mask in (([4, 0], [1, 0]), ([5], [1]))
    ]
    batch = batch_of(examples, Pad({"input_ids": 0}, mask="attention_mask", side="left"))
    assert type(batch) is BatchEncoding
    assert_equal(batch["attention_mask"], tensor([[T, F], [F, T]]))
    assert examples[0]["input_ids"] == [4, 0]


@pytest.mark.parametrize("workers", [0, 1])
def test_dataclasses_are_stacked_and_padded(workers):
    batch = batch_of([Example(np.ones(2), 1), Example(np.zeros(2), 2)], num_workers=workers)
    assert_equal(vars(batch), {"tokens": tensor([[1, 1], [0, 0]]).double(), "label": tensor([1, 2]), "mask": None})
    batch = batch_of([Example([1], 1), Example([2, 3], 2)], Pad({"tokens": 0}), num_workers=workers)
    assert (type(batch), batch.mask.tolist()) == (Example, [[T, F], [T, T]])


def test_ragged_fields_stay_lists_also_in_a_stock_loader():
    examples = [(torch.ones(2), {"boxes": torch.ones(count, 4), "id": count}) for count in (1, 0)]
    expected = [torch.ones(2, 2), {"boxes": [torch.ones(1, 4), torch.ones(0, 4)], "id": tensor([1, 0])}]
    for name in ("boxes", "1.boxes"):
        assert_equal(next(iter(DataLoader(examples, 2, collate_fn=Ragged(name)))), expected)
    assert batch_of(examples, Ragged(1))[1][0] is examples[0][1]
    assert batch_of(examples, Ragged())[1] is examples[1]


def test_whole_numbers_and_fractions_in_one_field_lose_nothing():
    assert Pad(0, mask=None)([[1], [0.5, 2], []]).tolist() == [[1, 0], [0.5, 2], [0, 0]]
    assert Pad(0, mask=None)([[1, 2.5]]).dtype == torch.float32


@pytest.mark.parametrize("workers", [0, 1])
def test_a_field_that_does_not_stack_is_named_with_its_shapes_and_the_remedy(workers):
    examples = [{"image": torch.ones(2), "boxes": torch.ones(5 if index == 18 else 3, 4)} for index in range(20)]
    with pytest.raises(treadle.DataError) as caught:
        list(Loader(examples, 2, sampler=[17, 18], num_workers=workers))
    assert str(caught.value) == (
        'cannot stack field "boxes": example 17 has shape (3, 4) and example 18 has (5, 4).\n'
        'Keep it as a list with collate_fn=Ragged("boxes"), or pad it with Pad({"boxes": 0}).'
    )


@pytest.mark.parametrize(
    ("examples", "collate_fn", "message"),
    [
        ([torch.ones(2), torch.ones(3)], None, r"(?s)the examples.*Ragged\(\).*Pad\(0\)"),
        (
            [([1], 0), ([1, 2], 0)],
            None,
            r"(?s)field 0: example 0 has length 1 and example 1 has length 2.*Pad\({0: 0}\)",
        ),
        ([{"a": {"b": 1}}, {"a": {"b": None}}], None, r'"a\.b": example 0 has type int and example 1 has None'),
        ([{"a": 1}, {"b": 1}], None, r"the keys \['a'\] and example 1 has the keys \['b'\]"),
        ([{"a": object()}] * 2, None, r'(?s)field "a", of type object.*Ragged\("a"\)'),
        ([{"ids": [1]}, {"ids": [1, 2]}], Pad({"idz": 0}), 'names "idz", but the examples have "ids"'),
        ([{"ids": 1}], Ragged("idz"), 'names "idz"'),
        ([{"a": torch.ones(1, dtype=torch.uint8)}], Pad({"a": -100}), "torch.uint8 cannot hold"),
        ([{"a": [1]}], Pad({"a": 0.5}), "cannot hold"),
        ([{"a": "text"}], Pad({"a": 0}), 'cannot pad field "a"'),
        ([{"a": 1}], Pad({"a": 0}), 'cannot pad field "a"'),
        ([torch.ones(1, 2), torch.ones(1, 3)], Pad(0), r"(?s)\(1, 2\) and example 1 has \(1, 3\).*dim="),
        ([{"a": [1], "mask": torch.ones(3, 3)}], Pad({"a": 0}), 'already have field "mask"'),
        ([Named([1], 0)], Pad({"tokens": 0}), 'Named has no field "mask"'),
    ],
)
def test_what_cannot_be_collated_is_explained(examples, collate_fn, message):
    with pytest.raises(treadle.DataError, match=message):
        batch_of(examples, collate_fn)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Pad("ids"),
        lambda: Pad({}),
        lambda: Pad({"ids": None}),
        lambda: Pad({"ids": 0}, side="top"),
        lambda: Pad({"ids": 0}, multiple_of=0),
        lambda: Pad({"ids": 0}, mask={"other": "m"}),
        lambda: Pad({"ids": 0}, mask=True),
        lambda: Ragged(["a", "b"]),
    ],
)
def test_wrong_arguments_are_refused(make):
    with pytest.raises(treadle.ConfigError):
        make()
