"""Attention and its masks, in the forms that each processor's kernels are quick and reliable with."""

import torch
import torch.nn.functional as F
from torch import Tensor

HIDDEN = -30_000.0
"""Added to a logit, it makes the key's weight exactly zero. Minus infinity can turn into NaN in a fused kernel."""
MASK_ALIGNMENT = 8
"""CUDA's memory-efficient attention copies a mask in every call, unless its rows are a multiple of this apart."""
_MANY_QUERIES = 16


def aligned(bias: Tensor) -> Tensor:
    """The same values, laid out so that no attention kernel has to copy them."""
    keys = bias.shape[-1]
    return F.pad(bias, (0, -keys % MASK_ALIGNMENT))[..., :keys]


def hiding(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """The bias that hides each key for which `hidden` is true."""
    return aligned(hidden.to(dtype) * HIDDEN)


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None, dropout: float = 0.0) -> Tensor:
    """Scaled dot-product attention over [B, heads, length, head width]. `bias` is added to the logits."""
    batch, heads, queries, width = query.shape
    in_bfloat16_on_cpu = query.is_cpu and query.dtype == torch.bfloat16
    if torch.is_grad_enabled() or dropout or not in_bfloat16_on_cpu or queries < _MANY_QUERIES:
        return F.scaled_dot_product_attention(query, key, value, bias, dropout)
    # The CPU's fused kernel does not use the bfloat16 instructions, and takes twice as long as these two products.
    query, key, value = (part.reshape(batch * heads, -1, width) for part in (query, key, value))
    logits = torch.baddbmm(query.new_empty(()), query, key.mT, beta=0, alpha=width**-0.5)
    if bias is not None:
        logits.view(batch, heads, queries, -1).add_(bias)
    return (torch.softmax(logits, -1, out=logits) @ value).view(batch, heads, queries, width)
