"""A model without its wrappers, and its training and evaluation modes."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from treadle.core.errors import warn


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside any `torch.compile` and data-parallel wrappers."""
    while (name := _wrapped_child(model)) is not None:
        model = model.get_submodule(name)
    return model


def bare_name(model: nn.Module, name: str) -> str:
    """What the tensor or module `name` would be called if no part of the model were wrapped."""
    kept = []
    module: nn.Module | None = model
    for part in name.split("."):
        if module is None or part != _wrapped_child(module):
            kept.append(part)
        module = None if module is None else module._modules.get(part)
    return ".".join(kept)


def bare_state(model: nn.Module) -> dict[str, Any]:
    """The model's `state_dict` under bare names. Like any `state_dict`, it aliases the live tensors."""
    live = model.state_dict()
    state: Any = OrderedDict((bare_name(model, name), value) for name, value in live.items())
    versions = getattr(live, "_metadata", {})
    state._metadata = {bare_name(model, name): version for name, version in versions.items()}
    return state  # type: ignore[no-any-return]


def load_bare_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Load, strictly, what `bare_state` gave, however either model was wrapped."""
    live = model.state_dict()
    names = {bare_name(model, name): name for name in live}
    renamed: Any = OrderedDict((names.get(name, name), value) for name, value in state.items())
    renamed._metadata = getattr(live, "_metadata", {})
    model.load_state_dict(renamed)


def start_training(model: nn.Module) -> None:
    """Switch a model that is wholly in eval mode, as pretrained ones come. Respect a mixed one."""
    parts = unwrapped(model).modules()
    if not any(part.training for part in parts if _wrapped_child(part) is None):
        model.train()


def warn_of_idle_dropout(model: nn.Module) -> None:
    """Warn once if a part in eval mode is being trained without the dropout that it was built with."""
    for name, part in model.named_modules():
        if part.training or not any(parameter.requires_grad for parameter in part.parameters()):
            continue
        if any(not layer.training and _drops_out(layer) for layer in part.modules()):
            where = f'"{bare_name(model, name)}"' if bare_name(model, name) else "the model"
            warn(
                "eval-mode-part",
                f"{where} is in eval mode and stays so, so it trains with its dropout off. Call "
                "model.train() before fit to turn it on, or freeze that part with requires_grad_(False).",
            )
            return


@contextlib.contextmanager
def eval_mode(*models: nn.Module) -> Iterator[None]:
    """Put models in eval mode, then give each of their parts the mode that it had."""
    modes = [(part, part.training) for model in models for part in model.modules()]
    for model in models:
        model.eval()
    try:
        yield
    finally:
        for part, training in modes:  # parents first, and through `train`, which a module may override
            if part.training != training:
                part.train(training)


def _wrapped_child(module: nn.Module) -> str | None:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def _drops_out(layer: nn.Module) -> bool:
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        return layer.dropout > 0
    return isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0
