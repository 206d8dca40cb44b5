"""Every private torch name that Treadle uses. When a new torch breaks something, look here first."""

import contextlib
import copy
import operator
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# Tensors

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul = torch._foreach_mul


def version_of(tensor: Tensor) -> int:
    """A number that grows whenever the tensor is changed in place."""
    return tensor._version


def storage_id(tensor: Tensor) -> int:
    """The identity of a tensor's memory. Unlike its address, an empty tensor has one too."""
    return int(tensor.untyped_storage()._cdata)


def local_shard(tensor: Any) -> Tensor:
    """This rank's part of a DTensor. `to_local` would give a new tensor that autograd tracks."""
    shard: Tensor = tensor._local_tensor
    return shard


def shard_offsets(tensor: Any) -> list[int]:
    """Where this rank's part of a DTensor begins, in each dimension."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    _, offsets = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return list(offsets)


def write_items(key: str, tensor: Any) -> list[Any]:
    """How torch.distributed.checkpoint describes this rank's part of a DTensor."""
    return list(tensor.__create_write_items__(key, tensor))


# Modules

BatchNormBase = nn.modules.batchnorm._BatchNorm
NormBase = nn.modules.batchnorm._NormBase  # BatchNorm and InstanceNorm
ConvBase = nn.modules.conv._ConvNd
DropoutBase = nn.modules.dropout._DropoutNd

COMPILED_CHILD = "_orig_mod"  # the name under which `torch.compile(model)` holds the model


def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """A module's children by name. `named_children` leaves out a second name for the same child."""
    return module._modules


def parameters_of(module: nn.Module) -> Mapping[str, Tensor | None]:
    """A module's own parameters by name, with those that are None."""
    return module._parameters


def buffers_of(module: nn.Module) -> Mapping[str, Tensor | None]:
    """A module's own buffers by name. `named_buffers` leaves out those that are None."""
    return module._buffers


def buffer_places(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The module and attribute of each buffer in a model, by its full name, also of those that are None."""
    return {
        f"{path}.{name}".lstrip("."): (module, name)
        for path, module in model.named_modules()
        for name, _ in buffers_of(module).items()  # a scripted module's cannot be iterated
    }


def unsaved_buffer_names(module: nn.Module) -> set[str]:
    """The names of a module's own buffers that were registered with `persistent=False`."""
    return module._non_persistent_buffers_set


def module_versions(state: Any) -> Any:
    """The version of each module that a `state_dict` carries beside its items, or None."""
    return getattr(state, "_metadata", None)


def set_module_versions(state: Any, versions: Any) -> None:
    if versions is not None:
        state._metadata = versions


def is_compiled(function: Any) -> bool:
    """Whether `torch.compile` has been applied to this function, or to this very module."""
    if not isinstance(function, nn.Module):
        return hasattr(function, "_torchdynamo_orig_callable")
    compiled_in_place = getattr(function, "_compiled_call_impl", None) is not None
    return COMPILED_CHILD in function._modules or compiled_in_place or is_compiled(function.forward)


def scripted_class(module: nn.Module) -> str:
    """The full name of the class that `torch.jit.script` made a module from, or "" for any other module."""
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return str(module._c.qualified_name).removeprefix("__torch__.") if is_scripted else ""  # type: ignore[union-attr]


# Autograd

hooks_of_tensor = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")  # each a dict, or None


def saved_by_nll_loss(node: Any) -> tuple[Tensor, int, bool] | None:
    """The targets and `ignore_index` of an `nll_loss` in a graph, and whether it takes their mean.

    It is None under gradient checkpointing, where reading the targets would run the forward pass again.
    """
    if node._raw_saved_target.unpack_hook is not None:
        return None
    ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63  # it may come without its sign
    return node._saved_target, ignored, node._saved_reduction == 1


# Operators and CUDA graphs


def written_arguments(op: Any, args: Any, kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that an operator may change in place. BatchNorm's operators do not declare theirs."""
    declared = op._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | dict(kwargs)
    names = [each.name for each in declared if each.alias_info is not None and each.alias_info.is_write]
    is_metadata = torch.Tag.inplace_view in op.tags
    return [] if is_metadata else [given.get(name) for name in (*names, "running_mean", "running_var")]


def abandon_graph_pool(device: torch.device, pool: Any) -> None:
    """Tell the allocator that a capture has ended. After a failed one, only newer versions of torch do so."""
    with contextlib.suppress(RuntimeError):  # it knows already
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


# Optimizers and schedulers


def mark_as_stepped(optimizer: Any) -> None:
    """Keep a scheduler from warning that it is stepped before its optimizer, as it would after a resume."""
    optimizer._opt_called = True


def is_plain_optimizer(optimizer: Any) -> bool:
    """Whether its `step` runs torch's own code and no other: no subclass, no patch and no hook."""
    if not type(optimizer).__module__.startswith("torch.optim.") or "step" in vars(optimizer):
        return False
    has_global_hooks = _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    return not (has_global_hooks or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def inner_schedulers(scheduler: Any) -> list[Any]:
    """Those that a `SequentialLR` or a `ChainedScheduler` is made of."""
    return list(getattr(scheduler, "_schedulers", ()))


def inner_states(state: Mapping[str, Any]) -> list[Any]:
    """The same of its `state_dict`."""
    return list(state.get("_schedulers", ()))


def last_rates(state: Mapping[str, Any]) -> list[Any]:
    """The rates that a scheduler had last set, from its `state_dict`."""
    return list(state.get("_last_lr", ()))


def scheduler_argument(scheduler: Any, name: str) -> Any:
    """An argument that a scheduler has kept under its own name, with or without an underscore, or None."""
    return getattr(scheduler, name, getattr(scheduler, f"_{name}", None))


def one_cycle_arguments(scheduler: Any) -> dict[str, Any]:
    """The arguments that a `OneCycleLR` keeps only in another form."""
    phases = scheduler._schedule_phases
    return {
        "pct_start": round((phases[0]["end_step"] + 1) / scheduler.total_steps, 9),
        "three_phase": len(phases) == 3,
        "anneal_strategy": getattr(scheduler, "_anneal_func_type", None),
    }


# Several ranks


def stop_broadcasting_buffers(ddp: Any) -> None:
    """Keep a DDP wrapper from sending rank 0's buffers in its next forward pass, which `no_sync` alone does not."""
    ddp.require_forward_param_sync = False


def group_stores() -> dict[Any, Any]:
    """Torch's own table from each process group to its backend and its store."""
    return torch.distributed.distributed_c10d._world.pg_map


def group_timeout(group: Any) -> timedelta | None:
    """How long a process group's collectives wait, or None if its backend does not say, as MPI does not."""
    for device in group._device_types:
        with contextlib.suppress(AttributeError, RuntimeError):
            return group._get_backend(device).options._timeout  # type: ignore[no-any-return]
    return None


# Data loading


def set_worker_info(info: Any) -> None:
    """Make `torch.utils.data.get_worker_info()` return `info` in this process."""
    torch.utils.data._utils.worker._worker_info = info


def report_initial_seed(seed: int) -> None:
    """Make `torch.initial_seed()` return `seed`, without changing what the generator draws next."""
    state = torch.default_generator.get_state()
    state[:8].view(torch.int64)[0] = seed  # the state begins with the seed, which is kept only to be reported
    torch.default_generator.set_state(state)


def replace_tensor_collation(stack: Callable[..., Tensor]) -> None:
    """Make `default_collate` stack tensors with `stack` in this process, unless the user has registered a function."""
    collate = torch.utils.data._utils.collate
    if collate.default_collate_fn_map.get(Tensor) is collate.collate_tensor_fn:
        collate.default_collate_fn_map[Tensor] = stack


def is_plain_shuffle(sampler: Any) -> bool:
    """Whether a sampler is the `RandomSampler` that `DataLoader(shuffle=True)` builds."""
    return type(sampler) is torch.utils.data.RandomSampler and sampler._num_samples is None and not sampler.replacement


def copy_data_loader(loader: Any, **changes: Any) -> Any:
    """A copy of a `DataLoader` that starts workers of its own, with changes that its `__setattr__` would refuse."""
    clone = copy.copy(loader)
    vars(clone).update(changes, _iterator=None)
    return clone


def iter_with_batch_sampler(loader: Any, sampler: Any) -> Iterator[Any]:
    """`iter(loader)`, with the keys taken from `sampler`. Any persistent workers are still the loader's own."""
    clone = copy_data_loader(loader, batch_sampler=sampler)
    if loader._iterator is not None:
        clone._iterator = loader._iterator
        clone._iterator._index_sampler = sampler
    batches: Iterator[Any] = iter(clone)
    loader._iterator = clone._iterator
    return batches


def persistent_iterator(loader: Any) -> Any:
    """The iterator that holds a `DataLoader`'s persistent workers, or None if it has none."""
    return getattr(loader, "_iterator", None) if loader.persistent_workers else None


def end_persistent_workers(loader: Any) -> None:
    """Drop the iterator that keeps a `DataLoader`'s persistent workers alive."""
    loader._iterator = None
