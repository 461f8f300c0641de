"""Which of a graph's arguments are compiled in, and how a change to one is noticed."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

STATISTICS = ("running_mean", "running_var")

_version = operator.attrgetter("_version")


def is_weight(placeholder: fx.Node, example: Any) -> bool:
    if type(example) is not torch.Tensor or "_buffers_" not in placeholder.name:
        return type(example) is nn.Parameter
    # A write to a tensor that was made under inference mode leaves no sign, and buffers hold state.
    return not example.is_inference() or any(name in placeholder.name for name in STATISTICS)


def stamp(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """Changes when one of them is replaced or written to."""
    try:
        return (*map(torch.Tensor.data_ptr, tensors), *map(_version, tensors))
    except RuntimeError:
        # Tensors that were made under inference mode count no versions.
        versions = (0 if tensor.is_inference() else tensor._version for tensor in tensors)
        return (*map(torch.Tensor.data_ptr, tensors), *versions)


def batch_counts(
    root: nn.Module | None, weights: Mapping[int, torch.Tensor]
) -> dict[int, torch.Tensor]:
    """For each weight that is a frozen norm's statistic, that norm's count of batches.

    Training changes the statistics with no new version, but it does give the count one.
    """
    counts = {
        id(getattr(norm, name, None)): count
        for norm in (() if root is None else root.modules())
        if not norm.training and (count := norm._buffers.get("num_batches_tracked")) is not None
        for name in STATISTICS
    }
    return {at: counts[id(weight)] for at, weight in weights.items() if id(weight) in counts}


def _count_fused_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A fused optimiser does not give new versions to what it writes."""
    for group in optimizer.param_groups:
        if group.get("fused"):
            torch.autograd.graph.increment_version(group["params"])


register_optimizer_step_post_hook(_count_fused_step)
