"""A whole `FlowBlock` as eight launches of two kernels.

A chunk has few rows, so the time goes into launches and into reading weights. Each product therefore takes its norm
and modulation before it, and its gate, residual or SwiGLU after it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from einops import rearrange
from torch import Tensor

from flower_vla_ros.models.flower.kernels.common import LOWEST, add_keys, dot, load_wide
from flower_vla_ros.models.flower.layers import EPSILON

ROWS = tl.constexpr(16)
"""Of each program's tile, and the fewest that tensor cores take."""
_EPSILON = tl.constexpr(EPSILON)
_CACHE_LINE_BYTES = 128


@triton.jit
def _follow_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """With `OVERLAP` a kernel starts before the previous one ends, and may touch only weights until it calls this."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def _prefetch(weights: tl.tensor, count: tl.tensor, LINE: tl.constexpr, LINES: tl.constexpr) -> None:
    """Asks for `count` consecutive weights at once, which the product's loop would fetch a few at a time."""
    lines = weights + tl.minimum(tl.arange(0, LINES) * LINE, count - 1)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def _inverse_rms(total: tl.tensor, squares: tl.tensor, WIDTH: tl.constexpr, VARIANCE: tl.constexpr) -> tl.tensor:
    """From the sums of each row's values and of their squares, as `layers.rms_normalise` defines it."""
    spread = tl.maximum(squares - total * total / WIDTH, 0.0) / (WIDTH - 1) if VARIANCE else squares / WIDTH
    return tl.rsqrt(spread + _EPSILON)[:, None]


@triton.jit
def product_kernel(
    inputs: tl.tensor,
    weights: tl.tensor,
    outputs: tl.tensor,
    gains: tl.tensor,
    shifts: tl.tensor,
    scales: tl.tensor,
    gates: tl.tensor,
    residuals: tl.tensor,
    rows: int,
    chunk_length: int,
    signal_stride: int,
    N: tl.constexpr,
    K: tl.constexpr,
    SWIGLU: tl.constexpr,
    VARIANCE: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    LINE: tl.constexpr,
    LINES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """[rows, K] by the transpose of [N, K], or with `SWIGLU` of [2N, K]. Any of `gains` to `residuals` may be None."""
    first = tl.program_id(0) * TILE_N
    if LINES:
        _prefetch(weights + first * K, tl.minimum(TILE_N, N - first) * K, LINE, LINES)
        if SWIGLU:
            _prefetch(weights + (first + N) * K, tl.minimum(TILE_N, N - first) * K, LINE, LINES)
    _follow_previous_kernel(OVERLAP)
    n = first + tl.arange(0, TILE_N)[None, :]
    m = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    signal = m // chunk_length * signal_stride
    if gains is not None:
        sums, squares = tl.zeros((ROWS, TILE_K), tl.float32), tl.zeros((ROWS, TILE_K), tl.float32)
        for offset in tl.static_range(0, K, TILE_K):
            columns = offset + tl.arange(0, TILE_K)[None, :]
            part = load_wide(inputs + m * K + columns, (m < rows) & (columns < K))
            sums, squares = sums + part, squares + part * part
        factor = _inverse_rms(tl.sum(sums, 1), tl.sum(squares, 1), K, VARIANCE)
    total, second = tl.zeros((ROWS, TILE_N), tl.float32), tl.zeros((ROWS, TILE_N), tl.float32)
    for start in range(0, K, TILE_K):
        k = start + tl.arange(0, TILE_K)
        live = (m < rows) & (k[None, :] < K)
        x = tl.load(inputs + m * K + k[None, :], live, 0.0)
        if gains is not None:
            wide = x.to(tl.float32) * factor * load_wide(gains + k, k < K)[None, :]
            if shifts is not None:
                wide *= 1 + load_wide(scales + signal + k[None, :], live)
                wide += load_wide(shifts + signal + k[None, :], live)
            x = wide.to(x.dtype)
        inside = (n < N) & (k[:, None] < K)
        total = dot(x, tl.load(weights + n * K + k[:, None], inside, 0.0), total)
        if SWIGLU:
            second = dot(x, tl.load(weights + (n + N) * K + k[:, None], inside, 0.0), second)
    written = (m < rows) & (n < N)
    if SWIGLU:
        total *= tl.sigmoid(total) * second
    if gates is not None:
        total *= load_wide(gates + signal + n, written)
    if residuals is not None:
        total += load_wide(residuals + m * N + n, written)
    tl.store(outputs + m * N + n, total.to(outputs.dtype.element_ty), written)


@triton.jit
def _load_head(
    starts: tl.tensor,
    gains: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    steps: tl.tensor,
    live: tl.tensor,
    HEAD: tl.constexpr,
    VARIANCE: tl.constexpr,
) -> tl.tensor:
    """One head's queries or keys, normalised if there are `gains`, and rotated if there is a `cos`."""
    d = tl.arange(0, HEAD)[None, :]
    x = tl.load(starts + d, live, 0.0)
    if gains is not None:
        wide = x.to(tl.float32)
        factor = _inverse_rms(tl.sum(wide, 1), tl.sum(wide * wide, 1), HEAD, VARIANCE)
        wide *= factor * tl.load(gains + d).to(tl.float32)
        if cos is not None:
            partner, angle = (d + HEAD // 2) % HEAD, steps * (HEAD // 2) + d % (HEAD // 2)
            other = load_wide(starts + partner, live) * factor * tl.load(gains + partner).to(tl.float32)
            wide *= load_wide(cos + angle, live)
            wide += tl.where(d < HEAD // 2, -other, other) * load_wide(sin + angle, live)
        x = wide.to(x.dtype)
    return x


@triton.jit
def attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    outputs: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    bias: tl.tensor,
    chunk_length: int,
    key_count: int,
    query_stride: int,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    bias_stride: int,
    HEAD: tl.constexpr,
    VARIANCE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes one head of one sample, and `ROWS` of its queries. Without a `bias` it is causal."""
    _follow_previous_kernel(OVERLAP)
    head, sample, d = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, HEAD)[None, :]
    steps = tl.program_id(2) * ROWS + tl.arange(0, ROWS)[:, None]
    rows, in_chunk = sample * chunk_length + steps, steps < chunk_length
    query = _load_head(
        queries + rows * query_stride + head * HEAD, query_gains, cos, sin, steps, in_chunk, HEAD, VARIANCE
    )
    keys += sample * key_strides[0] + head * key_strides[1]
    values += sample * value_strides[0] + head * value_strides[1]
    top, mass = tl.full((ROWS, 1), LOWEST, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    mixed = tl.zeros((ROWS, HEAD), tl.float32)
    for start in range(0, key_count, TILE_KEYS):
        j = start + tl.arange(0, TILE_KEYS)
        live = j[:, None] < key_count
        key = _load_head(keys + j[:, None] * key_strides[2], key_gains, cos, sin, j[:, None], live, HEAD, VARIANCE)
        logits = dot(query, tl.trans(key), tl.zeros((ROWS, TILE_KEYS), tl.float32)) * HEAD**-0.5
        if bias is None:
            logits = tl.where(j[None, :] <= steps, logits, LOWEST)
        else:
            logits += load_wide(bias + sample * bias_stride + j, j < key_count)[None, :]
            logits = tl.where(j[None, :] < key_count, logits, LOWEST)
        value = tl.load(values + j[:, None] * value_strides[2] + d, live, 0.0)
        top, mass, mixed = add_keys(logits, value, top, mass, mixed)
    tl.store(outputs + (rows * tl.num_programs(0) + head) * HEAD + d, (mixed / mass).to(query.dtype), in_chunk)


def _overlap(x: Tensor) -> dict[str, bool]:
    """Programmatic dependent launch, which GPUs have from Hopper on."""
    able = x.is_cuda and torch.cuda.get_device_capability(x.device) >= (9, 0)
    return {"OVERLAP": able, "launch_pdl": able}


def _product(
    x: Tensor,
    layer: Any,
    *,
    norm: Any = None,
    modulation: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    swiglu: bool = False,
) -> Tensor:
    """`modulation` is a shift and a scale. They and `gate` are [B, width] parts of one signal."""
    (batch, chunk_length, inputs), outputs = x.shape, layer.out_features // (2 if swiglu else 1)
    y, signal = x.new_empty(batch, chunk_length, outputs), modulation[0] if gate is None else gate
    # Narrow tiles give every multiprocessor work. Without tensor cores, float32 needs short ones to fit the registers.
    tile_n, tile_k = (16 if outputs <= 1024 else 32), (32 if x.dtype == torch.float32 else 128)
    line = _CACHE_LINE_BYTES // x.element_size()
    product_kernel[triton.cdiv(outputs, tile_n), triton.cdiv(batch * chunk_length, ROWS.value)](
        *(x, layer.weight, y, None if norm is None else norm.weight, *modulation, gate, residual),
        *(batch * chunk_length, chunk_length, 0 if signal is None else signal.stride(0)),
        N=outputs,
        K=inputs,
        SWIGLU=swiglu,
        VARIANCE=norm is not None and norm.form == "variance",
        TILE_N=tile_n,
        TILE_K=tile_k,
        LINE=line,
        LINES=triton.next_power_of_2(triton.cdiv(tile_n * inputs, line)) if x.is_cuda else 0,
        num_stages=3,
        **_overlap(x),
    )
    return y


def _attention(layer: Any, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """`queries` are the first columns of [B, steps, any]. Without a `bias` it is the self-attention."""
    batch, chunk_length, _ = queries.shape
    y = queries.new_empty(batch, chunk_length, layer.heads * layer.head_width)
    key_gains = layer.k_norm.weight if bias is None else None
    tables = (layer.cos, layer.sin) if bias is None and layer.rotates else (None, None)
    attention_kernel[layer.heads, batch, triton.cdiv(chunk_length, ROWS.value)](
        *(queries, keys, values, y, layer.q_norm.weight, key_gains, *tables, bias, chunk_length, keys.shape[2]),
        *(queries.stride(1), keys.stride()[:3], values.stride()[:3], 0 if bias is None else bias.stride(0)),
        HEAD=layer.head_width,
        VARIANCE=layer.q_norm.form == "variance",
        TILE_KEYS=16 if bias is None or y.dtype == torch.float32 else 64,
        num_stages=2,
        **_overlap(y),
    )
    return y


def fused_flow_block(
    block: Any, x: Tensor, signal: Tensor, memory: tuple[Tensor, Tensor] | None, bias: Tensor
) -> Tensor:
    """As `FlowBlock.forward`, where each sample has its own row of `signal`, `memory` and `bias`."""
    x, own = x.contiguous(), block.self_attn
    shift1, scale1, gate1, shift2, scale2, gate2 = signal.chunk(6, -1)
    qkv = _product(x, own.qkv, norm=block.self_norm, modulation=(shift1, scale1))
    _, keys, values = rearrange(qkv, "b step (qkv h d) -> qkv b h step d", qkv=3, h=own.heads).unbind(0)
    x = _product(_attention(own, qkv, keys, values, None), own.proj, gate=gate1, residual=x)
    if memory is not None:
        cross = block.cross_attn
        queries = _product(x, cross.q_proj, norm=block.cross_norm)
        x = _product(_attention(cross, queries, *memory, bias), cross.proj, residual=x)
    hidden = _product(x, block.ffn.gate_and_value, norm=block.ffn_norm, modulation=(shift2, scale2), swiglu=True)
    return _product(hidden, block.ffn.proj, gate=gate2, residual=x)
