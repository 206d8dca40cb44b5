import dataclasses
from collections import OrderedDict, defaultdict, namedtuple
from types import MappingProxyType

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from transformers import BatchEncoding

from treadle.core.batch import count_examples, to_device

META = torch.device("meta")
Pair = namedtuple("Pair", "inputs targets")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    tensor: torch.Tensor
    rest: object


class Graph:
    def __init__(self):
        self.nodes = torch.zeros(6, 2)

    def to(self, device):
        self.nodes = self.nodes.to(device)
        return self


def test_every_tensor_moves_types_are_kept_and_the_original_is_untouched():
    encoding = BatchEncoding({"ids": torch.ones(2)}, n_sequences=1)
    batch = Pair(Frozen(torch.ones(1), {"text": ["a", None], "deep": (torch.ones(1), "b")}), encoding)
    moved = to_device(batch, META)

    assert [type(part) for part in (moved, *moved)] == [Pair, Frozen, BatchEncoding]
    assert moved.inputs.rest["text"] == ["a", None]
    assert moved.targets.n_sequences == 1
    for each, device in [(moved, "meta"), (batch, "cpu")]:
        tensors = each.inputs.tensor, each.inputs.rest["deep"][0], each.targets["ids"]
        assert [tensor.device.type for tensor in tensors] == [device] * 3


@pytest.mark.parametrize("make", [OrderedDict, MappingProxyType, lambda items: defaultdict(list, items)])
def test_other_mappings_keep_their_type(make):
    batch = make({"x": torch.ones(1)})
    moved = to_device(batch, META)
    assert (type(moved), moved["x"].is_meta, batch["x"].is_meta) == (type(batch), True, False)


def test_an_object_that_moves_itself_in_place_is_copied_first():
    graph = Graph()
    assert to_device([graph], META)[0].nodes.is_meta
    assert graph.nodes.is_cpu


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu():
    moved = to_device(pack_sequence([torch.ones(2), torch.ones(1)]), META)
    assert (moved.data.is_meta, moved.batch_sizes.is_cpu) == (True, True)


IMAGES = [torch.zeros(3, 4 + k, 6) for k in range(5)]


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        (IMAGES, 5),
        ({"text": ["a", "b", "c"], "ids": torch.zeros(3, 7)}, 3),
        ((IMAGES, torch.zeros(5)), 5),
        ([IMAGES, [{"boxes": torch.zeros(k, 4)} for k in range(5)]], 5),
        ([torch.zeros(4, 9), torch.zeros(4)], 4),
        ([torch.zeros(4, 9), torch.zeros(4, 9), torch.zeros(4)], 4),
        ((torch.zeros(9, 4, 2), torch.zeros(4)), 4),
        ({"scale": torch.tensor(1.0), "x": torch.zeros(6)}, 6),
        (Frozen(torch.zeros(7), None), 7),
        ([torch.zeros(4, k, 8) for k in (5, 6, 7)], 4),
        (Graph(), 6),
        (17, 1),
    ],
)
def test_examples_are_counted_in_any_batch(batch, count):
    assert count_examples(batch) == count
