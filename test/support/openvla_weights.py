"""The weights of the OpenVLA reference cases, as a pure function of name, shape and seed. Exact in bfloat16."""

import hashlib
import math

import numpy as np

ACTION_ROWS = ((31744, 32000),)
STREAM = 0.02  # size of the language model's residual stream; small, so the RMSNorm epsilon matters
GAINS = {"q_proj": 1.75, "k_proj": 1.75, "o_proj": 1.5 * STREAM, "down_proj": STREAM, "fc3": STREAM, "qkv": 1.5}


def noise(name, shape, seed):
    """Uniform float64 values with mean 0 and variance 1 (SplitMix64 over the flat index)."""
    u64 = np.uint64
    start = int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:8], "little")
    z = np.arange(1, math.prod(shape) + 1, dtype=u64) * u64(0x9E3779B97F4A7C15) + u64(start)
    z = (z ^ (z >> u64(30))) * u64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> u64(27))) * u64(0x94D049BB133111EB)
    top = ((z ^ (z >> u64(31))) >> u64(40)).astype(np.float64)
    return ((top / 2.0**23 - 1.0) * math.sqrt(3.0)).reshape(shape)


def seeded_weight(name, shape, seed, loud_rows=ACTION_ROWS):
    """One float32 parameter. `loud_rows` lists the [start, stop) token ids that can win the argmax."""
    x = noise(name, shape, seed)
    owner, leaf = name.split(".")[-2:]
    if leaf == "scale_factor":
        x = 0.6 + 0.25 * x
    elif leaf == "bias":
        x = x * (0.2 * GAINS.get(owner, 1.0))
    elif "norm" in owner:
        x = 1.0 + 0.25 * x
    elif owner == "embed_tokens":
        x = x * STREAM
    elif owner == "lm_head":
        gain = np.full((shape[0], 1), 0.5)
        for start, stop in loud_rows:
            gain[start:stop] = 4.0
        x = x * gain / math.sqrt(shape[1])
    elif leaf == "weight":
        x = x * (GAINS.get(owner, 1.0) / math.sqrt(math.prod(shape[1:])))
    else:  # position table, class token, register tokens, pooling query
        x = x * 0.5
    return (x.astype(np.float32).view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)
