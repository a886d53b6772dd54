"""What the flow's and the tower's kernels share."""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-1e30)
"""A logit whose weight is zero. Unlike minus infinity, it can be subtracted from itself."""


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """By default Triton would round float32 inputs to TF32."""
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def load_wide(pointers: tl.tensor, live: tl.tensor) -> tl.tensor:
    """As float32, with zeros where it is not `live`."""
    return tl.load(pointers, live, 0.0).to(tl.float32)


@triton.jit
def add_keys(logits: tl.tensor, values: tl.tensor, top: tl.tensor, mass: tl.tensor, mixed: tl.tensor) -> tl.tuple:
    """One step of a running softmax: each query's largest logit, its sum of weights, and its weighted values."""
    higher = tl.maximum(top, tl.max(logits, 1)[:, None])
    weights, kept = tl.exp(logits - higher), tl.exp(top - higher)
    return higher, mass * kept + tl.sum(weights, 1)[:, None], dot(weights.to(values.dtype), values, mixed * kept)
