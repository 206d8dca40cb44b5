"""A model without its wrappers, and its training and evaluation modes."""

import contextlib
import inspect
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from treadle.core import torch_compat
from treadle.core.errors import warn

Modes = list[tuple[nn.Module, bool]]


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside any `torch.compile` and data-parallel wrappers."""
    while (name := _wrapped_child(model)) is not None:
        model = model.get_submodule(name)
    return model


def without_ddp(model: nn.Module) -> nn.Module:
    """What ranks call. The wrapper would hide the model's attributes, and Treadle adds up the gradients itself."""
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def bare_name(model: nn.Module, name: str) -> str:
    """What the tensor or module `name` would be called if no part of the model were wrapped."""
    kept = []
    module: nn.Module | None = model
    for part in name.split("."):
        if module is None or part != _wrapped_child(module):
            kept.append(part)
        children = {} if module is None else torch_compat.children_of(module)
        module = children[part] if part in children else None  # noqa: SIM401, as a scripted module's have no `get`
    return ".".join(kept)


def bare_state(model: nn.Module) -> dict[str, Any]:
    """The model's `state_dict` under bare names. Like any `state_dict`, it aliases the live tensors."""
    live = model.state_dict()
    state: Any = OrderedDict((bare_name(model, name), value) for name, value in live.items())
    versions = torch_compat.module_versions(live) or {}
    torch_compat.set_module_versions(state, {bare_name(model, name): version for name, version in versions.items()})
    return state  # type: ignore[no-any-return]


def start_training(model: nn.Module, optimized: Iterable[Tensor]) -> None:
    """Call `model.train()`, but leave in eval mode the parts that the user put there.

    A part into which adapters have been injected trains, apart from its BatchNorm layers. A model that is itself in
    eval mode, as pretrained ones come, is switched whole, unless only a new head is trained: a linear probe.
    """
    root = unwrapped(model)
    stay = {module for module in model.modules() if not module.training}
    if root.training:
        adapted = [part for part in _eval_mode_parts(root) if any(map(_is_training_weights, part.modules()))]
    elif not _has_only_new_parts_trained(root, optimized):
        model.train()
        return
    elif any(_is_training_weights(module) and _eval_mode_parts(module) for module in root.modules()):
        adapted = [root]  # unlike a new head, an adapter wraps a layer that was there before
    else:
        return
    stay -= {
        module for part in adapted for module in part.modules() if not isinstance(module, torch_compat.BatchNormBase)
    }
    model.train()  # a model may override it, to keep its BatchNorm frozen
    set_modes([(module, module.training and module not in stay) for module in model.modules()])


def _eval_mode_parts(module: nn.Module) -> list[nn.Module]:
    """The outermost modules in eval mode, at or below `module`."""
    return [part for child in module.children() for part in _eval_mode_parts(child)] if module.training else [module]


def _is_training_weights(module: nn.Module) -> bool:
    return module.training and any(parameter.requires_grad for parameter in module.parameters())


def _has_only_new_parts_trained(root: nn.Module, optimized: Iterable[Tensor]) -> bool:
    """Whether some part of a model in eval mode is in training mode, and nothing in eval mode is trained."""
    trained = {id(parameter) for parameter in optimized if parameter.requires_grad}
    of_old_parts = (p for module in root.modules() if not module.training for p in module.parameters(recurse=False))
    has_new_part = any(module.training and _wrapped_child(module) is None for module in root.modules())
    return has_new_part and not any(id(parameter) in trained for parameter in of_old_parts)


def overrides_train(module: nn.Module) -> bool:
    """Whether switching this module's mode runs code that is not torch's."""
    return not all(getattr(type(module), name).__module__.startswith("torch.") for name in ("train", "eval"))


def sparse_parts(model: nn.Module) -> list[nn.Module]:
    """The embeddings whose weights get sparse gradients."""
    return [part for part in model.modules() if getattr(part, "sparse", False) is True]


def modes_of(*models: nn.Module) -> Modes:
    return [(part, part.training) for model in models for part in model.modules()]


def set_modes(modes: Modes) -> None:
    for part, training in modes:  # parents first, and through `train`, which a module may override
        if part.training != training:
            part.train(training)


def warn_of_eval_mode_parts(model: nn.Module) -> None:
    """Warn once if a part in eval mode is being trained, and would act differently in training mode."""
    for name, part in model.named_modules():
        # A norm that is in eval mode by itself has had its statistics frozen on purpose.
        if part.training or isinstance(part, torch_compat.NormBase):
            continue
        layers = [layer for layer in part.modules() if not layer.training]
        is_trained = any(parameter.requires_grad for layer in layers for parameter in layer.parameters(recurse=False))
        if is_trained and (effect := next(filter(None, map(_effect_of_eval_mode, layers)), None)):
            where = f'"{bare_name(model, name)}"' if bare_name(model, name) else "the model"
            warn(
                "eval-mode-part",
                f"{where} is in eval mode and stays so, so it trains with {effect}. Call model.train() before fit to "
                "change that, or freeze that part with requires_grad_(False).",
            )
            return


@contextlib.contextmanager
def in_training_mode(model: nn.Module) -> Iterator[None]:
    """The context for saving or loading weights from outside a run, in case the model merges some in eval mode."""
    modes = modes_of(model)
    if any(overrides_train(module) and not is_training for module, is_training in modes):
        model.train()
    try:
        yield
    finally:
        set_modes(modes)


@contextlib.contextmanager
def eval_mode(*models: nn.Module) -> Iterator[None]:
    """Put models in eval mode, then give each of their parts the mode that it had."""
    modes = modes_of(*models)
    for model in models:
        model.eval()
    try:
        yield
    finally:
        set_modes(modes)


def _wrapped_child(module: nn.Module) -> str | None:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    return torch_compat.COMPILED_CHILD if torch_compat.COMPILED_CHILD in torch_compat.children_of(module) else None


def _effect_of_eval_mode(layer: nn.Module) -> str | None:
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        return "its dropout off" if layer.dropout > 0 else None
    if isinstance(layer, torch_compat.DropoutBase):
        return "its dropout off" if layer.p > 0 else None
    if isinstance(layer, torch_compat.NormBase):
        return f"the statistics of its {type(layer).__name__} frozen" if layer.track_running_stats else None
    code = getattr(inspect.unwrap(layer.forward), "__code__", None)
    reads_its_mode = code is not None and "training" in code.co_names
    return f"its {type(layer).__name__} acting as in evaluation" if reads_its_mode else None
