"""The norm of gradients and clipping by it, also for the sparse and fp16 ones that torch's functions do not take."""

import math

import torch
from torch import nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from hardy import compat
from hardy.transfers import Number


def total_norm(parameters: list[nn.Parameter], *, as_tensor: bool) -> Number:
    """The 2-norm of the gradients. Only clipping needs a tensor, with torch's rounding; on a CPU a float is quicker."""
    grads = [g.coalesce().values() if g.is_sparse else g for p in parameters if (g := p.grad) is not None]
    if not grads:
        return torch.zeros(())
    dtypes = {grad.dtype for grad in grads}
    if torch.float16 in dtypes:  # Its range is too small for a norm.
        norms = [
            torch.linalg.vector_norm(g, dtype=torch.promote_types(g.dtype, torch.float32)) for g in grads
        ]
    elif len(dtypes) == 1 and (as_tensor or not grads[0].is_cpu):
        return get_total_norm(grads)
    else:  # For mixed types torch would sum in another order than stored runs did.
        norms = list(compat.foreach_norm(grads))
    if not as_tensor and norms[0].is_cpu:
        return math.hypot(*map(float, norms))
    return torch.linalg.vector_norm(torch.stack(norms))  # type: ignore[no-any-return]


def clip_with_norm(parameters: list[nn.Parameter], max_norm: float, norm: torch.Tensor) -> None:
    dense = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad.mul_(torch.clamp(max_norm / (norm + 1e-6), max=1.0))
        else:
            dense.append(parameter)
    clip_grads_with_norm_(dense, max_norm, norm)
