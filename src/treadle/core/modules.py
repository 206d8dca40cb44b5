"""A model without its wrappers, and its training and evaluation modes."""

import contextlib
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

    A model that is itself in eval mode, as pretrained ones come, is switched whole, also if it has a new head.
    It is left as it is only if some part is in training mode and none in eval mode is trained: a linear probe.
    """
    resting = {part for part in model.modules() if not part.training}
    if unwrapped(model) in resting:
        trained = {id(parameter) for parameter in optimized if parameter.requires_grad}
        mixed = any(part.training and _wrapped_child(part) is None for part in model.modules())
        if mixed and not any(id(p) in trained for part in resting for p in part.parameters(recurse=False)):
            return
        resting = set()
    model.train()  # a model may override it, to keep its BatchNorm frozen
    if resting:
        set_modes([(part, part.training and part not in resting) for part in model.modules()])


def sparse_parts(model: nn.Module) -> list[nn.Module]:
    """The embeddings whose weights get sparse gradients."""
    return [part for part in model.modules() if getattr(part, "sparse", False) is True]


def modes_of(*models: nn.Module) -> Modes:
    return [(part, part.training) for model in models for part in model.modules()]


def set_modes(modes: Modes) -> None:
    for part, training in modes:  # parents first, and through `train`, which a module may override
        if part.training != training:
            part.train(training)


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


def _drops_out(layer: nn.Module) -> bool:
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        return layer.dropout > 0
    return isinstance(layer, torch_compat.DropoutBase) and layer.p > 0
