"""Working with the user's optimizer: checking it, clipping its gradients, and loading its state exactly."""

import contextlib
import copy
import inspect
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from treadle.core import torch_compat
from treadle.core.errors import ConfigError
from treadle.distributed.sharding import is_sharded, reshard, sharded_like, sharded_parts


def check_optimizer(optimizer: object, modules: Collection[nn.Module], precision: str) -> None:
    """Refuse an optimizer that cannot train these modules."""
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(
            f"optimizer must be a torch optimizer, as in torch.optim.AdamW(model.parameters()), but is "
            f"{optimizer!r}. Check the order of the arguments."
        )
    if getattr(optimizer, "is_second_order", False):
        raise ConfigError(
            f"optimizer: {type(optimizer).__name__} differentiates the gradients, and Treadle's backward pass keeps "
            "no graph of them. Use an optimizer that does not need backward(create_graph=True)."
        )
    parameters = parameters_of(optimizer)
    _refuse_unsharded(optimizer, modules)
    if len(_foreign_parameters(optimizer, modules)) == len(parameters):
        raise ConfigError("optimizer has none of this model's parameters. Build it from model.parameters().")
    if precision == "fp16" and any(p.dtype == torch.float16 and p.requires_grad for p in parameters):
        raise ConfigError('precision="fp16" keeps the weights in float32. Leave out model.half().')
    if precision == "fp16" and any(p.is_complex() and p.requires_grad for p in parameters):
        raise ConfigError('precision="fp16" cannot unscale complex gradients. Use "fp32" or "bf16".')


def uses_closure(optimizer: Optimizer, closure: bool | None, precision: str) -> bool:
    """Resolve the Trainer's `closure` argument for one optimizer."""
    name, signature = type(optimizer).__name__, inspect.signature(type(optimizer).step)
    may_have_one, may_lack_one = _accepts(signature, optimizer, None), _accepts(signature, optimizer)
    closure = not may_lack_one if closure is None else closure
    if not (may_have_one if closure else may_lack_one):
        needs = "takes no closure" if may_lack_one else "needs a closure" if may_have_one else "needs other arguments"
        raise ConfigError(f"optimizer: {name}.step {needs}. Leave out closure=, or give it step(self, closure=None).")
    if closure and precision == "fp16":
        raise ConfigError(
            f'precision="fp16" scales the loss, which torch cannot do in the closure of {name}. Use "bf16".'
        )
    if closure and any(map(is_sharded, parameters_of(optimizer))):
        raise ConfigError(f"a closure is not supported with fully_shard. Give {name} a model that is not sharded.")
    return closure


def _accepts(signature: inspect.Signature, *arguments: Any) -> bool:
    try:
        signature.bind(*arguments)
    except TypeError:
        return False
    return True


def inner_optimizers(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Those that it wraps and whose state is not its own, as with SAM, by their attributes' names."""
    inner = {name: value for name, value in vars(optimizer).items() if isinstance(value, Optimizer)}
    return {name: each for name, each in inner.items() if each.state is not optimizer.state}


def refuse_mixed_sharding(optimizer: Optimizer, *, is_scaled: bool) -> None:
    """Refuse sharded and whole parameters where one fused or foreach kernel would get both, which torch cannot do."""
    groups = [each for each in optimizer.param_groups if each["params"] and (each.get("fused") or _is_foreach(each))]
    for parameters in [parameters_of(optimizer)] if is_scaled else [group["params"] for group in groups]:
        if len({is_sharded(parameter) for parameter in parameters if parameter.requires_grad}) > 1:
            raise ConfigError(
                "optimizer has both sharded and whole parameters, which torch cannot update together. Call fully_shard "
                "on the model itself as well as on its blocks, or without fp16, give the whole ones their own group."
            )


def _is_foreach(group: Mapping[str, Any]) -> bool:
    foreach = group.get("foreach", False)
    return not group["params"][0].is_cpu if foreach is None else bool(foreach)


def refuse_foreign_parameters(optimizer: Optimizer, modules: Collection[nn.Module]) -> None:
    """Refuse an optimizer that trains something which no checkpoint or best model would hold."""
    _refuse_unsharded(optimizer, modules)
    if foreign := _foreign_parameters(optimizer, modules):
        raise ConfigError(
            f"optimizer has parameters that belong to neither the model nor loss_fn ({len(foreign)} of them), so "
            "no checkpoint would hold them. Make them part of the model, and build the optimizer after that."
        )


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def clone_optimizer(optimizer: Optimizer, *, with_state: bool = True) -> Optimizer:
    """A second optimizer for the same parameters. A `deepcopy` would lose its hooks and a subclass's attributes."""
    clone, own = object.__new__(type(optimizer)), vars(optimizer)
    shared: dict[int, Any] = {id(parameter): parameter for parameter in parameters_of(optimizer)}
    shared |= {id(value): value for name, value in own.items() if "hooks" in name or isinstance(value, nn.Module)}
    shared |= {id(optimizer): clone} | ({} if with_state else {id(optimizer.state): defaultdict(dict)})
    for name in own.keys() - {"step"}:  # a scheduler's patch, which calls the original
        vars(clone)[name] = own[name]
        with contextlib.suppress(TypeError):  # a process group, a lock
            vars(clone)[name] = copy.deepcopy(own[name], shared)
    return clone


def group_names(optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> list[list[str | None]]:
    """The names of the parameters in each group."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    return [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]


def progress_keys(optimizer: Optimizer) -> set[str]:
    """The entries of its groups that no argument sets, such as the counters of a schedule-free optimizer."""
    kinds = [kind for each in (optimizer, *inner_optimizers(optimizer).values()) for kind in type(each).__mro__]
    constructors = [vars(kind)["__init__"] for kind in kinds if "__init__" in vars(kind)]
    arguments = {name for each in constructors for name in inspect.signature(each).parameters}
    return optimizer.defaults.keys() - arguments - {"lr", "momentum", "betas"}


def unpruned(groups: list[list[str | None]]) -> list[list[str | None]]:
    """`group_names` without the suffix that pruning gives a parameter."""
    return [[name and name.removesuffix("_orig") for name in group] for group in groups]


def saved_groups(state: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The parameter groups in a `state_dict`. A wrapper such as Lookahead has them in that of the optimizer inside."""
    if "param_groups" in state:
        return list(state["param_groups"])
    return next(filter(None, (saved_groups(part) for part in state.values() if isinstance(part, Mapping))), [])


def load_optimizer(optimizer: Optimizer, state: dict[str, Any], *, keep_dtypes: bool) -> None:
    """Load a `state_dict`. Torch casts all state to its parameter's dtype; `keep_dtypes` undoes that."""
    # A wrapper may have a layout of its own, with nothing to adjust.
    numbers = [number for group in state.get("param_groups", ()) for number in group["params"]]
    for number, parameter in zip(numbers, parameters_of(optimizer), strict=False):
        if is_sharded(parameter) and number in state["state"]:
            state["state"][number] = {k: sharded_like(parameter, each) for k, each in state["state"][number].items()}
    optimizer.load_state_dict(state)
    torch_compat.mark_as_stepped(optimizer)
    if keep_dtypes and numbers:
        _restore_dtypes(optimizer, state, numbers)
    align_state(optimizer)


def _restore_dtypes(optimizer: Optimizer, state: dict[str, Any], numbers: list[int]) -> None:
    for number, parameter in zip(numbers, parameters_of(optimizer), strict=True):
        for name, saved in state["state"].get(number, {}).items():
            live = optimizer.state[parameter].get(name)
            if isinstance(saved, Tensor) and isinstance(live, Tensor) and live.dtype != saved.dtype and name != "step":
                optimizer.state[parameter][name] = saved.to(live.device)


def align_state(optimizer: Optimizer) -> None:
    """Give optimizer state its parameter's device and strides. Fused kernels assume both, silently."""
    if any(state[name].device != parameter.device for parameter, state, name in _misaligned(optimizer)):
        optimizer.load_state_dict(optimizer.state_dict())  # torch knows which counters stay on the CPU
    for parameter, state, name in _misaligned(optimizer):
        state[name] = torch.empty_like(parameter, dtype=state[name].dtype).copy_(state[name])


def _misaligned(optimizer: Optimizer) -> list[tuple[Tensor, dict[str, Any], str]]:
    return [
        (parameter, state, name)
        for parameter, state in optimizer.state.items()
        if isinstance(parameter, Tensor) and parameter.ndim
        for name, value in state.items()
        if isinstance(value, Tensor) and value.layout == torch.strided and value.shape == parameter.shape
        if (value.device, value.stride()) != (parameter.device, parameter.stride())
    ]


def _refuse_unsharded(optimizer: Optimizer, modules: Collection[nn.Module]) -> None:
    """Refuse an optimizer that still has the parameters which `fully_shard` has replaced."""
    if any(map(sharded_parts, modules)):
        for module in modules:
            reshard(module)
        if _foreign_parameters(optimizer, modules):
            raise ConfigError(
                "optimizer was built before fully_shard, which replaced the parameters, so it would update nothing. "
                "Shard the model first, then build the optimizer."
            )


def _foreign_parameters(optimizer: Optimizer, modules: Collection[nn.Module]) -> list[Tensor]:
    known = {id(parameter) for module in modules for parameter in module.parameters()}
    return [parameter for parameter in parameters_of(optimizer) if id(parameter) not in known]


def gradient_norm(parameters: Iterable[Tensor]) -> Tensor:
    """The norm of all gradients together."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    whole = [_stored_values(gradient) for gradient in gradients if not is_sharded(gradient)]
    norm = nn.utils.get_total_norm(whole)
    if sharded := list(filter(is_sharded, gradients)):
        distributed: Any = nn.utils.get_total_norm(sharded)
        sharded_norm = distributed.full_tensor()
        return torch.hypot(sharded_norm, norm.to(sharded_norm))
    return norm


def _stored_values(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout == torch.strided else tensor.to_sparse_coo().coalesce().values()


def clip_gradients(parameters: list[Tensor], max_norm: float, norm: Tensor) -> None:
    """Scale gradients whose norm is `norm` down to `max_norm`. Torch cannot take sharded and whole ones in one call."""
    for sharded in {is_sharded(parameter) for parameter in parameters}:
        nn.utils.clip_grads_with_norm_([p for p in parameters if is_sharded(p) is sharded], max_norm, norm)
