import pytest
import torch
from support.gpu import TIERS

from flower_vla_ros.models.accel.tiers import triton_obstacle


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    """The references are in true float32, and cuDNN's default is TF32."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(params=TIERS)
def tier(request):
    """A tier's name."""
    if request.param in ("kernels", "compiled") and (obstacle := triton_obstacle(torch.device("cuda"))):
        pytest.skip(f"this tier needs Triton and an Ampere or later GPU, but {obstacle}")
    return request.param
