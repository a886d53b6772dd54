"""A real GPU gives the CPU's results, for batches, prefixes and instructions that change, and from any thread."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.fast_path import KINDS, actions, write_kind
from support.gpu import assert_values, load_on_tier
from transformers.models.florence2 import modeling_florence2 as florence

from flower_vla_ros import Observation, load_policy
from flower_vla_ros.models.accel.self_test import probe_image
from flower_vla_ros.models.flower.tower import WindowAttention
from flower_vla_ros.models.openvla.random_weights import write_generated_checkpoint


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("bfloat16", 0.03)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_gives_the_cpus_actions(kind, tier, dtype, tolerance, tmp_path):
    folder, calls = write_kind(tmp_path, kind), ((0, 1), (1, 1), (2, 3), (3, 1))
    plain, policy = load_policy(folder, device="cpu", fast=False), load_on_tier(folder, tier, dtype=dtype)
    started_on = policy.fast_path and policy.fast_path.tier
    with ThreadPoolExecutor(1) as thread:
        found = [thread.submit(actions, policy, *call).result() for call in calls]
    assert (policy.fast_path and policy.fast_path.tier) is started_on
    assert_values(np.concatenate(found), np.concatenate([actions(plain, *call) for call in calls]), tolerance)


@pytest.mark.parametrize("tier", ["compiled", "graph", "eager"], indirect=True)
def test_a_gpu_gives_the_cpus_tokens(tier, tmp_path):
    folder = write_generated_checkpoint(tmp_path, small=True)
    plain = load_policy(folder, device="cpu", stats="bridge_orig", fast=False)
    policy = load_on_tier(folder, tier, stats="bridge_orig", dtype="float32")
    seen = [Observation({"primary": probe_image(30 + seed, 40, seed)}, "put" + " the" * seed) for seed in range(6)]
    with ThreadPoolExecutor(1) as thread:
        found = [thread.submit(policy.generate, batch).result() for batch in (seen[:1], seen[1:2], seen[2:5], seen[5:])]
    assert_values(np.concatenate(found), np.concatenate([plain.generate([one]) for one in seen]), 0)


@pytest.mark.parametrize("side", [4, 7, 14, 28])
@torch.no_grad()
def test_cudas_masked_kernel_agrees_with_the_cpu(side):
    config = florence.Florence2VisionConfig(embed_dim=[64], num_heads=[2], window_size=12)
    attention, cells = WindowAttention(config, 0), torch.randn(2, side, side, 64)
    expected = attention(cells)
    found = attention.to("cuda", torch.bfloat16)(cells.to("cuda", torch.bfloat16))
    assert_values(found.float().cpu(), expected, 0.02)
