"""Puts a FLOWER policy on the fast path, and checks it against the plain one."""

import numpy as np
import torch

from flower_vla_ros.models.accel.cuda_graphs import GraphRunner, can_capture, compile_blocks, should_compile
from flower_vla_ros.models.accel.onednn import can_pack, pack_linears
from flower_vla_ros.models.accel.self_test import check_probe, probe_image
from flower_vla_ros.models.flower.policy import FlowerPolicy
from flower_vla_ros.policy import Floats

PROBE_CAMERA = (480, 640)
"""The commonest camera, so that the probe's graph is usually the one in use."""
CPU_PROBE_SIZE = 32
"""A CPU runs the same code at any size, and a full-size image would add seconds to every start."""
_USUAL_TOKENS = 392
"""Of two 224 px views in the tower's third stage, which has most of the work."""


def _probe(policy: FlowerPolicy, image_seed: int, seed: int) -> Floats:
    """Normalised actions. `seed` decides every input but the images."""
    config, spec, random = policy.network.config, policy.spec, np.random.default_rng(seed)
    size, camera = spec.image_size, PROBE_CAMERA
    if policy.program.device.type == "cpu" and config.tower.grid_side(CPU_PROBE_SIZE) >= 1:
        size = min(size, CPU_PROBE_SIZE)
        camera = (size + 1, size + 2)
    row = policy.sampler_inputs(0.5 * random.standard_normal(spec.noise_shape), None, 0, 0.0)
    for index, view in enumerate(policy.program.views):
        row[view] = np.stack([probe_image(*camera, image_seed + index)] * spec.frames)
    row["input_ids"] = random.integers(0, policy.tokenizer.get_vocab_size(), config.text_length)
    row["text_mask"] = (np.arange(config.text_length) < 3 + seed).astype(np.int64)
    if spec.state:
        row["state"] = random.uniform(-1, 1, policy.program.state_width).astype(np.float32)
    return policy.run([row], size)[..., policy.entry.columns]


def accelerate(policy: FlowerPolicy, *, large: bool, compiled: bool | None) -> None:
    """Only a `large` network repays packed weights and, unless `compiled` says otherwise, compiled blocks."""
    network, device, dtype = policy.network, policy.program.device, policy.network.flow.dtype
    compiling = should_compile(device, large=large, compiled=compiled)
    plain = _probe(policy, image_seed=0, seed=0)
    policy.program.hoist()
    # The tower's activations have their channels last, and each convolution would convert its weight to match.
    for conv in network.vlm.vision_tower.convs:
        conv.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if large and can_pack(device, dtype):
        pack_linears(network.flow.blocks, policy.spec.chunk_length)
        pack_linears(network.vlm.vision_tower, _USUAL_TOKENS)
        pack_linears(network.vlm.encoder, _USUAL_TOKENS)
    if can_capture(device):
        if compiling:
            compile_blocks(network.repeated_blocks())
        policy.runner = GraphRunner(policy.program, device)
        # Captured on other inputs, so that the comparison finds any that a replay fails to renew.
        _probe(policy, image_seed=200, seed=5)
    check_probe(plain, _probe(policy, image_seed=0, seed=0), _probe(policy, image_seed=100, seed=0), dtype)
