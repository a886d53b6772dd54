"""The fused kernels against the modules that they replace: in Triton's interpreter, or on a real GPU.

The interpreter computes nonsense in bfloat16, so float16 stands in for it there.
"""

import os
from copy import deepcopy

import pytest
import torch
from support.checkpoints import generated_network, tiny_config
from support.fast_path import KINDS, actions, write_kind
from support.gpu import assert_values
from support.kernel_cases import FLOW_CASES, TOWER_CASES, flow_case, tower_case

from flower_vla_ros import load_policy
from flower_vla_ros.models.accel.blocks import substituted
from flower_vla_ros.models.flower import kernels
from flower_vla_ros.models.flower.kernels.flow import fused_flow_block
from flower_vla_ros.models.flower.kernels.tower import FusedTowerBlock

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
HALF = torch.float16 if DEVICE == "cpu" else torch.bfloat16
each_precision = pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=["full", "half"])


def assert_as_good_as_the_module(found, rounded, expected):
    """In half precision, the kernels may be half as far again from float32 as the module's own `rounded` result is."""
    tolerance = 2e-5 if found.dtype == torch.float32 else 1.5 * (rounded.float().cpu() - expected).abs().max().item()
    assert_values(found.float().cpu(), expected, tolerance)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@each_precision
@pytest.mark.parametrize("name", FLOW_CASES)
def test_the_flow_block(name, dtype):
    block, inputs = flow_case(**FLOW_CASES[name])
    twin, given = flow_case(DEVICE, dtype, **FLOW_CASES[name])
    assert_as_good_as_the_module(fused_flow_block(twin, *given), twin(*given), block(*inputs))


@each_precision
@pytest.mark.parametrize("name", TOWER_CASES)
def test_the_tower_block(name, dtype):
    block, grid = tower_case(**TOWER_CASES[name])
    given = grid.to(DEVICE, dtype, copy=True)
    twin = deepcopy(block).to(DEVICE, dtype)
    assert_as_good_as_the_module(FusedTowerBlock(twin)(given), twin(given), block(grid))
    assert_values(given.cpu(), grid.to(dtype), 0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_policy(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    policy = load_policy(write_kind(tmp_path, kind), device=DEVICE, fast=False)
    expected, fused = actions(policy, 1, batch=2), kernels.fused_blocks(policy.network, {})
    assert len(fused) == 4
    policy.program.hoist()
    with substituted(fused):
        found = actions(policy, 1, batch=2)
    assert_values(found, expected, 2e-5)


def test_what_the_kernels_do_not_cover_keeps_its_fallback():
    odd = generated_network(tiny_config(20, width=48))
    assert not kernels.fused_blocks(odd, {}).keys() & set(odd.flow.blocks)
    network = generated_network(tiny_config(20))
    block = network.flow.blocks[0]
    fused = kernels.fused_blocks(network, {block: lambda *_: "fallback"})
    assert fused[block](torch.zeros(kernels.MAX_FLOW_SAMPLES + 1, 8, 32), None, None, None) == "fallback"
