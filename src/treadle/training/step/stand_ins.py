"""A batch for a rank that has none, where the model needs every rank in every pass."""

import torch

from treadle.core.batch import map_tensors
from treadle.data.readers.fetch import NOTHING, Counted, is_something
from treadle.distributed.communicator import Communicator


def or_stand_in(item: Counted, ranks: Communicator) -> Counted:
    """`item`, or if that is nothing while another rank has a batch, a copy of that one."""
    if not ranks.in_lockstep:
        return item
    have = [bool(each) for [each] in ranks.all_gather(is_something(item))]
    if all(have) or not any(have):
        return item
    giver = have.index(True)
    own = (map_tensors(torch.Tensor.cpu, item[0]), item[1]) if giver == ranks.rank else NOTHING
    given = ranks.all_gather_object(own)[giver]
    return item if is_something(item) else given
