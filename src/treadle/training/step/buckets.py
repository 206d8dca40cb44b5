"""The all-reduce of gradients, in buckets that are sent while the backward pass is still running.

DDP does the same, but it needs every rank to use every parameter in every step. It also rearranges its buckets after
the first step, which changes how sums round after a resume.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core import torch_compat
from treadle.core.modules import sparse_parts
from treadle.distributed.communicator import Communicator
from treadle.distributed.sharding import is_sharded
from treadle.training.step.optimizers import parameters_of

# A bucket's length decides the order in which three or more ranks are added. So changing either of these changes how
# a stored run rounds from its next step on.
_BUCKET_BYTES = 25 * 2**20
_PADDING = 2


class Bucket:
    """The gradients of some parameters, side by side in one tensor."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes) + _PADDING)
        # Fused optimizers assume that a gradient has the strides of its parameter.
        layouts = [torch.empty_like(parameter, device="meta") for parameter in parameters]
        parts = self.flat[:-_PADDING].split(sizes)
        self.views = [part.as_strided(like.shape, like.stride()) for part, like in zip(parts, layouts, strict=True)]


class GradientBuckets:
    """Sums the gradients of one optimizer's parameters over the ranks. FSDP does that itself for sharded ones."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, communicator: Communicator) -> None:
        self._optimizer, self._communicator = optimizer, communicator
        self._sparse = {id(module.weight) for module in sparse_parts(model)}
        self._parameters: list[Tensor] = []
        self._buckets: list[Bucket] = []
        self._hooks: list[Any] = []
        self._sent: list[Any] = []  # a handle for each bucket that is on its way
        self._missing: list[int] = []  # for each bucket, how many of its gradients are yet to come
        self._unused: set[int] = set()  # the parameters that have put no gradient in a bucket
        self._scale: float | None = None  # set during a step's last backward pass
        communicator.after_failure(self._catch_up)

    def prepare(self) -> None:
        """Begin a step. The buckets are made again if a callback has frozen or unfrozen parameters."""
        parameters = [p for p in parameters_of(self._optimizer) if p.requires_grad and not is_sharded(p)]
        self._unused = {id(parameter) for parameter in parameters}
        if list(map(id, parameters)) == list(map(id, self._parameters)):
            return
        self._parameters = parameters
        # Gradients arrive in about the reverse order of the parameters.
        self._buckets = _buckets_for([p for p in reversed(parameters) if id(p) not in self._sparse])
        for hook in self._hooks:
            hook.remove()
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(self._on_gradient_in(index))
            for index, bucket in enumerate(self._buckets[:-1])  # nothing is left for the last to overlap with
            for parameter in bucket.parameters
        ]

    @contextlib.contextmanager
    def sent_when_full(self, scale: float) -> Iterator[None]:
        """A context for a step's last backward pass, in which each bucket is sent, times `scale`, once it is full."""
        self._scale = scale
        self._missing = [len(bucket.parameters) for bucket in self._buckets]
        try:
            yield
        finally:
            self._scale = None

    def send_rest(self, scale: float) -> None:
        while len(self._sent) < len(self._buckets):
            self._send_next(scale)

    @property
    def hold_everything(self) -> bool:
        """After `send_rest`: whether every parameter has a gradient in the buckets, and none outside them."""
        return not self._unused and all(parameter.grad is None for parameter in self._parameters)

    def receive(self, scale: float, *, divisor: float, is_complete: bool) -> None:
        """Make each gradient the sum over the ranks, over `divisor`. One that no rank has stays None.

        Args:
            is_complete: Whether the buckets of all ranks `hold_everything`.
        """
        self._wait()
        unused, leftovers = (set[int](), []) if is_complete else self._exchange_leftovers(scale)
        for bucket in self._buckets:
            bucket.flat.div_(divisor)
            for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
                parameter.grad = None if id(parameter) in unused else view
        for parameter, leftover in leftovers:
            gradient = leftover.to(parameter.device) / divisor
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient

    def discard(self) -> None:
        """In place of `receive`: let the buckets arrive, and use none of them."""
        self._wait()

    def _exchange_leftovers(self, scale: float) -> tuple[set[int], list[tuple[Tensor, Tensor]]]:
        """The parameters that no rank has used, and all gradients that are sparse or came after their bucket left."""
        parameters = self._parameters
        unused = {index for index, p in enumerate(parameters) if id(p) in self._unused}
        leftovers = {index: (p.grad * scale).cpu() for index, p in enumerate(parameters) if p.grad is not None}
        all_unused, all_leftovers = zip(*self._communicator.all_gather_object_now((unused, leftovers)), strict=True)
        for parameter in parameters:
            parameter.grad = None
        return (
            {id(parameters[index]) for index in set.intersection(*all_unused)},
            [(parameters[index], gradient) for of_rank in all_leftovers for index, gradient in of_rank.items()],
        )

    def _catch_up(self) -> None:
        """After a failure on any rank, match the buckets that the others have sent, so that the group stays usable."""
        most = max(self._communicator.all_gather_object_now(len(self._sent)))
        if most and not self._sent:
            self.prepare()
        while len(self._sent) < most:
            self._send_next(0.0)
        self._wait()

    def _on_gradient_in(self, index: int) -> Callable[[Tensor], None]:
        def hook(_: Tensor) -> None:
            if self._scale is not None:
                self._missing[index] -= 1
                while self._missing[len(self._sent)] <= 0:  # all ranks must send in the same order
                    self._send_next(self._scale)

        return hook

    @torch.no_grad()
    def _send_next(self, scale: float) -> None:
        bucket = self._buckets[len(self._sent)]
        views, gradients = [], []
        for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
            if parameter.grad is None or parameter.grad.is_sparse:
                view.zero_()
            else:
                views.append(view)
                gradients.append(parameter.grad)
                parameter.grad = None
                self._unused.discard(id(parameter))
        if views:
            torch_compat.foreach_copy_(views, gradients)
        bucket.flat.mul_(scale)
        self._sent.append(self._communicator.start_all_reduce(bucket.flat))

    def _wait(self) -> None:
        sent, self._sent = self._sent, []
        self._communicator.wait(sent)


def _buckets_for(parameters: list[Tensor]) -> list[Bucket]:
    groups: list[list[Tensor]] = []
    room = 0
    for parameter in parameters:
        if room <= 0 or (parameter.device, parameter.dtype) != (groups[-1][0].device, groups[-1][0].dtype):
            groups.append([])
            room = _BUCKET_BYTES
        groups[-1].append(parameter)
        room -= parameter.nbytes
    return [Bucket(group) for group in groups]
