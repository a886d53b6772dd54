"""Puts a FLOWER policy on the fast path, and checks it against the plain one."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from flower_vla_ros.models.accel.blocks import Substitutes
from flower_vla_ros.models.accel.cuda_graphs import Arrays, EagerRunner, NewRunner, Runner, padded_batch
from flower_vla_ros.models.accel.onednn import can_pack, pack_weights
from flower_vla_ros.models.accel.self_test import PROBES, Probe, SelfTest, Variation, other_images, probe_image
from flower_vla_ros.models.accel.tiers import FastPath, Tier, TierOptions, log_choice
from flower_vla_ros.models.flower.policy import FlowerPolicy
from flower_vla_ros.policy import Floats

PROBE_CAMERA = (480, 640)
"""The commonest camera, so that the probe's graph is usually the one in use."""
CPU_PROBE_SIZE = 32
"""A CPU runs the same code at any size, and a full-size image would add seconds to every start."""
_USUAL_CELLS = 392
"""Of two 224 px views in the tower's third stage, which has most of the work."""


@dataclass(frozen=True)
class _Shape:
    """What decides a graph."""

    batch: int
    views: tuple[tuple[int, ...], ...]
    """Each camera's frames, height and width."""
    image_size: int


class FlowerFastPath(FastPath):
    """It is also the policy's runner, and tests each new shape before it trusts it."""

    family = "FLOWER"
    has_kernels = True

    def __init__(self, policy: FlowerPolicy, options: TierOptions, *, large: bool) -> None:
        super().__init__(policy.program.device, policy.network.flow.dtype, options, large=large)
        # The policy owns this, and a cycle would keep the weights in memory after the policy has been dropped.
        self._policy: FlowerPolicy = weakref.proxy(policy)
        self._plain = EagerRunner(policy.program, self.device)
        self.runner: Runner = self._plain

    @property
    def fixed_shapes(self) -> bool:
        return self.runner.fixed_shapes

    def __call__(self, arrays: Arrays, *constants: Any) -> NDArray[Any]:
        views = tuple(arrays[view].shape[1:4] for view in self._policy.program.views)
        shape = _Shape(padded_batch(len(arrays["noise"])), views, *constants)
        with self.lock:
            self.check_once(shape, partial(self.self_test, shape))
            return self.runner(arrays, *constants)

    def blocks(self) -> list[nn.Module]:
        return self._policy.network.repeated_blocks()

    def fused_blocks(self, fallbacks: Substitutes) -> Substitutes:
        from flower_vla_ros.models.flower.kernels import fused_blocks

        return fused_blocks(self._policy.network, fallbacks)

    def run_with(self, new_runner: NewRunner) -> None:
        self.runner = new_runner(self._policy.program, self.device)

    def usual_shape(self) -> _Shape:
        spec, tower = self._policy.spec, self._policy.network.config.tower
        size, camera = spec.image_size, PROBE_CAMERA
        if self.device.type == "cpu" and tower.grid_side(CPU_PROBE_SIZE) >= 1:
            size = min(size, CPU_PROBE_SIZE)
            camera = (size + 1, size + 2)
        return _Shape(1, ((spec.frames, *camera),) * len(spec.cameras), size)

    def self_test(self, shape: _Shape) -> SelfTest:
        """Takes the expected actions from the network as it is now."""
        probes = [self._probe(shape, seed) for seed in range(PROBES)]
        expected = np.concatenate([self._actions(self._plain, [probe], shape) for probe in probes])
        # Graphs are tested as they are captured. The eager tier has no such moment, so it tries a larger batch now.
        batch_sizes = [shape.batch, 2] if self.tier is Tier.EAGER else [shape.batch]
        return SelfTest(
            lambda rows: self._actions(self.runner, rows, shape),
            probes,
            expected,
            self._variations(),
            self.dtype,
            batch_sizes,
        )

    def _actions(self, runner: Runner, probes: Sequence[Probe], shape: _Shape) -> Floats:
        arrays = {name: np.stack([probe[name] for probe in probes]) for name in probes[0]}
        return runner(arrays, shape.image_size)[..., self._policy.entry.columns]

    def _probe(self, shape: _Shape, seed: int) -> Probe:
        policy, random = self._policy, np.random.default_rng(seed)
        length = policy.network.config.text_length
        probe = policy.sampler_inputs(0.5 * random.standard_normal(policy.spec.noise_shape), None, 0, 0.0)
        for index, (view, (frames, height, width)) in enumerate(zip(policy.program.views, shape.views, strict=True)):
            probe[view] = np.stack([probe_image(height, width, 100 * seed + index)] * frames)
        probe["input_ids"] = random.integers(0, policy.tokenizer.get_vocab_size(), length)
        probe["text_mask"] = (np.arange(length) < 3 + 4 * seed).astype(np.int64)
        if policy.spec.state:
            probe["state"] = random.uniform(-1, 1, policy.program.state_width).astype(np.float32)
        return probe

    def _variations(self) -> list[Variation]:
        policy, config = self._policy, self._policy.network.config
        earlier_steps = slice(max(policy.spec.chunk_length - 1, 1))

        def change_what_is_masked(probe: Probe) -> Probe:
            noise, kept = 1 + probe["noise"], (earlier_steps, policy.entry.columns)
            noise[kept] = probe["noise"][kept]
            ids = probe["input_ids"] * probe["text_mask"] if config.hides_padding else probe["input_ids"]
            return {**probe, "noise": noise, "input_ids": ids}

        masked = "The fast path has lost a mask: padding, a later step or an unused column changed a probe's actions."
        variations = [
            other_images(*policy.program.views),
            Variation(change_what_is_masked, alters=False, fault=masked, rows=earlier_steps),
        ]
        if config.cross_attention and not config.hides_padding:
            # This variant adds the mask's values to the logits, so larger ones must have an effect.
            fault = "On a probe input the fast path ignores the text's mask in its cross-attention."
            variations.append(Variation(lambda probe: {**probe, "text_mask": 8 * probe["text_mask"]}, True, fault))
        return variations


def accelerate(policy: FlowerPolicy, options: TierOptions, *, large: bool) -> None:
    """Only a `large` network repays packed weights and, unless the options say otherwise, compiled blocks."""
    network, device, dtype = policy.network, policy.program.device, policy.network.flow.dtype
    if not options.fast:
        log_choice(FlowerFastPath.family, device, dtype, Tier.EAGER)
        return
    path = FlowerFastPath(policy, options, large=large)
    shape = path.usual_shape()
    test = path.self_test(shape)
    policy.program.hoist()
    # The tower's activations have their channels last, and each convolution would convert its weight to match.
    for conv in network.vlm.vision_tower.convs:
        conv.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if large and can_pack(device, dtype):
        pack_weights(network.flow.blocks, policy.spec.chunk_length)
        pack_weights(network.vlm.vision_tower, _USUAL_CELLS)
        pack_weights(network.vlm.encoder, _USUAL_CELLS)
        if network.config.cross_attention:
            pack_weights(network.flow.context, _USUAL_CELLS)
    path.start(shape, test)
    policy.runner = policy.fast_path = path
