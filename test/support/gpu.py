"""For tests that run on a real GPU, and as a rehearsal on the stand-in."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.null_gpu import CARD

from flower_vla_ros import load_policy
from flower_vla_ros.models.accel.tiers import Tier

TIERS = {
    "kernels": (Tier.KERNELS, {"kernels": True}),
    "compiled": (Tier.COMPILED, {"compile": True}),
    "graph": (Tier.GRAPH, {"compile": False}),
    "eager": (Tier.EAGER, {"fast": False}),
}


def assert_values(found, expected, tolerance):
    """Ends the test on the stand-in, so call it after everything that should be rehearsed."""
    assert np.shape(found) == np.shape(expected)
    if CARD:
        pytest.skip("it ran up to its comparison, but the stand-in GPU computes no values")
    assert_allclose(found, expected, rtol=0, atol=tolerance)


def load_on_tier(checkpoint, name, **options):
    """Fails if the policy has had to step down."""
    tier, chosen = TIERS[name]
    policy = load_policy(checkpoint, **options | {"device": "cuda"} | chosen)
    assert (policy.fast_path.tier if policy.fast_path else Tier.EAGER) is tier
    return policy
