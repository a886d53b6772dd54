"""Tiny FLOWER checkpoints that between them use every part of the fast path, and inputs for them."""

import numpy as np
from support.checkpoints import plain_spec, write_tiny_checkpoint

from flower_vla_ros import Observation

KINDS = {
    "hoisted": ({"guidance": 2}, 0),
    "with state": ({"variant": "pret", "rms_norm": "variance", "pooled_context": "readout", "positions": "learned"}, 3),
}


def write_kind(folder, kind):
    config, state = KINDS[kind]
    return write_tiny_checkpoint(folder, plain_spec(state=state), **config)


def actions(policy, seed, batch=1, camera=(24, 40)):
    """Every input depends on `seed`, the instruction's length and the prefix included."""
    random = np.random.default_rng(seed)
    observations = [
        Observation(
            {role: random.integers(0, 256, (*camera, 3), np.uint8) for role in policy.spec.cameras},
            "go " * (1 + seed + row),
            random.normal(size=3),
        )
        for row in range(batch)
    ]
    noise, prefix = 0.3 * random.normal(size=(batch, 8, 16)), np.zeros((batch, seed % 4, 7))
    return np.array([chunk.actions for chunk in policy.predict_batch(observations, noise=noise, prefix=prefix)])
