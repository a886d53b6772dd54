"""Puts an OpenVLA policy on the fast path, and checks it against the plain one."""

import numpy as np

from flower_vla_ros.models.accel.cuda_graphs import GraphRunner, can_capture, compile_blocks, should_compile
from flower_vla_ros.models.accel.self_test import check_probe, probe_image
from flower_vla_ros.models.openvla.policy import OpenVlaPolicy
from flower_vla_ros.policy import Floats


def _probe(policy: OpenVlaPolicy, image_seed: int, seed: int) -> Floats:
    """Logits after given tokens, since rounding may tip a close choice and with it every later one."""
    size, count = policy.spec.image_size, len(policy.spec.actions)
    tokens = policy.action_tokens.encode(np.random.default_rng(seed).uniform(-1, 1, count))
    prompt = policy.prompt_ids("lift the pot" + " up" * seed)
    logits = policy.decoder.action_logits(probe_image(size, size, image_seed), prompt, tokens)
    # bfloat16 rounds in proportion to the largest.
    return logits / (np.abs(logits).max() or 1)


def accelerate(policy: OpenVlaPolicy, *, large: bool, compiled: bool | None) -> None:
    network = policy.decoder.network
    compiling = should_compile(network.device, large=large, compiled=compiled)
    plain = fast = _probe(policy, image_seed=0, seed=0)
    if can_capture(network.device):
        if compiling:
            compile_blocks(network.repeated_blocks())
        policy.decoder.run_with(GraphRunner)
        # Captured on other inputs, so that the comparison finds any that a replay fails to renew.
        _probe(policy, image_seed=200, seed=2)
        fast = _probe(policy, image_seed=0, seed=0)
    check_probe(plain, fast, _probe(policy, image_seed=100, seed=0), network.dtype)
