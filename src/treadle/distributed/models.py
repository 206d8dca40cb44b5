"""Making a model ready for several ranks."""

import contextlib
from collections.abc import Collection, Iterator

from torch import nn

from treadle.core.errors import ConfigError
from treadle.distributed.communicator import Communicator
from treadle.distributed.sharding import is_sharded, sharded_parts


@contextlib.contextmanager
def shared(modules: Collection[nn.Module], ranks: Communicator) -> Iterator[None]:
    """A context in which all ranks start from rank 0's weights, and any DDP wrapper keeps quiet."""
    parts = [part for module in modules for part in module.modules()]
    parameters = [parameter for module in modules for parameter in module.parameters()]
    is_fsdp = any(map(sharded_parts, modules))
    if any(map(nn.parameter.is_lazy, parameters)):
        raise ConfigError("ranks cannot agree on lazy layers. Call the model on one batch before you give it to them.")
    if not is_fsdp and any(map(is_sharded, parameters)):
        raise ConfigError("the model is spread over the ranks by other means than fully_shard, which is not supported.")
    if len(set(ranks.all_gather_object(tuple(tuple(parameter.shape) for parameter in parameters)))) > 1:
        raise ConfigError("the model has other shapes on another rank. Build it alike on all, after treadle.seed.")
    ranks.in_lockstep = is_fsdp or any(isinstance(part, nn.SyncBatchNorm) for part in parts)
    ranks.broadcast_tensors(parameter for parameter in parameters if not is_sharded(parameter))
    share_buffers(modules, ranks)

    wrappers = [part for part in parts if isinstance(part, nn.parallel.DistributedDataParallel)]
    with contextlib.ExitStack() as stack:
        for wrapper in wrappers:
            stack.enter_context(wrapper.no_sync())
            wrapper.require_forward_param_sync = False
        yield


def share_buffers(modules: Collection[nn.Module], ranks: Communicator) -> None:
    ranks.broadcast_tensors(getattr(part, name) for module in modules for part, name in whole_buffers(module))


def whole_buffers(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Where the buffers are that a checkpoint holds and each rank has all of, such as BatchNorm's statistics."""
    for part in model.modules():
        for name, buffer in part._buffers.items():
            if buffer is not None and name not in part._non_persistent_buffers_set and not is_sharded(buffer):
                yield part, name
