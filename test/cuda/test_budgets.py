"""The full-size models through `load_policy` on the stand-in GPU: launches, memory, and only replays after it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import null_gpu

from flower_vla_ros import Observation, load_policy
from flower_vla_ros.models.accel.tiers import Tier
from flower_vla_ros.models.flower import random_weights as flower
from flower_vla_ros.models.openvla import random_weights as openvla

GIB = 1 << 30


def predict(policy, instruction="go", batch=1, **sampling):
    images = {role: np.zeros((480, 640, 3), np.uint8) for role in policy.spec.cameras}
    return policy.predict_batch(
        [Observation(images, instruction, np.zeros(len(policy.spec.state)))] * batch, **sampling
    )


def count(nodes, text):
    return sum(text in node.name for node in nodes)


def assert_only_replays_from_now_on(policy):
    """Whatever the thread, the instruction or the prefix."""
    predict(policy)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(
            predict, policy, "put the cup in the sink", prefix=[np.zeros((3, len(policy.spec.actions)))]
        ).result()
    found = null_gpu.events()
    assert null_gpu.only_replays(found) == 2
    assert sum(event.kind == "sync" for event in found) == 2


@pytest.mark.parametrize(
    ("options", "tier", "launches"),
    [({"kernels": True}, Tier.KERNELS, 1100), ({}, Tier.COMPILED, 2000), ({"compile": False}, Tier.GRAPH, 3800)],
    ids=["kernels", "compiled", "plain_graph"],
)
def test_flower(full_flower, options, tier, launches, warnings):
    policy = load_policy(full_flower, preset="calvin", **options)
    assert (policy.fast_path.tier, policy.fast_path.dtype, warnings()) == (tier, torch.bfloat16, [])
    (nodes,) = null_gpu.captures(null_gpu.events())
    assert len(nodes) <= launches
    assert count(nodes, "product_kernel") == (6 * 72 if tier is Tier.KERNELS else 0)
    # Padding a mask is a fill in the model's precision, and would be repeated in each of 84 attentions.
    assert count(nodes, "FillFunctorIN3c108BFloat16") < 84
    assert torch.cuda.max_memory_reserved() <= 2.5 * GIB
    assert_only_replays_from_now_on(policy)


def test_one_view_keeps_its_channels_last(tmp_path, warnings):
    folder = null_gpu.write_hollow_checkpoint(flower, tmp_path, "pret")
    policy = load_policy(folder, stats="bridge_dataset", cameras=["primary"], compile=False)
    (nodes,) = null_gpu.captures(null_gpu.events())
    assert (count(nodes, "channels last"), count(nodes, "channels first"), warnings()) == (52, 0, [])
    assert_only_replays_from_now_on(policy)


def test_kernels_take_guidance_a_state_and_a_long_chunk_but_not_a_large_batch(tmp_path, warnings):
    folder = null_gpu.write_hollow_checkpoint(flower, tmp_path, "pret")
    model = {"stats": "none", "action_space": "bimanual_nav", "prompt": "{instruction}", "frequency": 50}
    policy = load_policy(folder, **model, guidance=2, chunk_length=50, rms_norm="variance", kernels=True, compile=False)
    assert policy.spec.state
    predict(policy, batch=8)
    alone, together = null_gpu.captures(null_gpu.events())
    assert (count(alone, "product_kernel"), count(together, "product_kernel"), warnings()) == (6 * 48, 0, [])
    assert count(together, "window_kernel") == 12
    assert_only_replays_from_now_on(policy)


def test_openvla(tmp_path, warnings):
    policy = load_policy(null_gpu.write_hollow_checkpoint(openvla, tmp_path), stats="bridge_orig")
    assert (policy.fast_path.tier, warnings()) == (Tier.COMPILED, [])
    first, later = null_gpu.captures(null_gpu.events())
    assert len(first) <= 950
    assert len(later) <= 400
    assert torch.cuda.max_memory_reserved() <= 15.5 * GIB
    predict(policy, "put the cup in the sink")
    assert null_gpu.only_replays(null_gpu.events()) == policy.decoder.passes
