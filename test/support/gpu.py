"""For tests that run on a real GPU, and as a rehearsal on the stand-in."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.null_gpu import CARD


def assert_values(found, expected, tolerance):
    """Ends the test on the stand-in, so call it after everything that should be rehearsed."""
    assert np.shape(found) == np.shape(expected)
    if CARD:
        pytest.skip("it ran up to its comparison, but the stand-in GPU computes no values")
    assert_allclose(found, expected, rtol=0, atol=tolerance)
