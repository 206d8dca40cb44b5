"""Making the ranks' copies of a model agree."""

import contextlib
from collections.abc import Collection, Iterable, Iterator

from torch import Tensor, nn

from treadle.core import torch_compat
from treadle.core.errors import ConfigError
from treadle.distributed.communicator import Communicator
from treadle.distributed.sharding import is_sharded, sharded_parts


@contextlib.contextmanager
def replicated(roots: Collection[nn.Module], communicator: Communicator) -> Iterator[None]:
    """The context for work on several ranks: all start from rank 0's weights, and all fail if one does."""
    modules = [module for root in roots for module in root.modules()]
    is_fsdp = any(map(sharded_parts, roots))
    in_lockstep = is_fsdp or any(isinstance(module, nn.SyncBatchNorm) for module in modules)
    with communicator.together(in_lockstep=in_lockstep), contextlib.ExitStack() as stack:
        parameters = [parameter for root in roots for parameter in root.parameters()]
        _check_parameters(parameters, is_fsdp, communicator)
        broadcast_parameters(parameters, communicator)
        broadcast_buffers(roots, communicator)
        for module in modules:
            if isinstance(module, nn.parallel.DistributedDataParallel):  # Treadle does its work, so it must not
                stack.enter_context(module.no_sync())
                torch_compat.stop_broadcasting_buffers(module)
        yield


def broadcast_parameters(parameters: Iterable[Tensor], communicator: Communicator, source: int = 0) -> None:
    """Give all ranks the parameters of rank `source`, apart from those that are sharded."""
    communicator.broadcast_tensors((parameter for parameter in parameters if not is_sharded(parameter)), source)


def broadcast_buffers(roots: Collection[nn.Module], communicator: Communicator) -> None:
    """Give all ranks the buffers of rank 0, which are the ones that are saved."""
    places = (place for root in roots for place in replicated_buffers(root))
    communicator.broadcast_tensors(getattr(module, name) for module, name in places)


def replicated_buffers(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The module and name of each buffer that is saved and not sharded, such as BatchNorm's statistics."""
    for module in model.modules():
        for name, buffer in torch_compat.buffers_of(module).items():
            if buffer is not None and name not in torch_compat.unsaved_buffer_names(module) and not is_sharded(buffer):
                yield module, name


def _check_parameters(parameters: list[nn.Parameter], is_fsdp: bool, communicator: Communicator) -> None:
    if any(map(nn.parameter.is_lazy, parameters)):
        raise ConfigError("ranks cannot agree on lazy layers. Call the model on one batch before you give it to them.")
    if not is_fsdp and any(map(is_sharded, parameters)):
        raise ConfigError("the model is spread over the ranks by other means than fully_shard, which is not supported.")
    if len(set(communicator.all_gather_object(tuple(tuple(parameter.shape) for parameter in parameters)))) > 1:
        raise ConfigError("the model has other shapes on another rank. Build it alike on all, after treadle.seed.")
