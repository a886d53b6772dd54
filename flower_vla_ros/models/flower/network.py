"""The whole FLOWER network, with its sampler and its loss. Training and inference run the same code."""

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from flower_vla_ros.models.flower.config import FlowerConfig
from flower_vla_ros.models.flower.flow import FlowConditioning, FlowTransformer
from flower_vla_ros.models.flower.stack import Stack
from flower_vla_ros.models.flower.vlm import Encoded, VisionLanguageModel
from flower_vla_ros.policy import Floats

TimeSampler = Literal["uniform", "ln", "pi_zero"]


def sample_times(sampler: TimeSampler, count: int, device: torch.device | str = "cpu") -> Tensor:
    """Flow times for training. Time 1 is noise and time 0 is data."""
    if sampler == "uniform":
        return (torch.rand(1, device=device) + torch.arange(count, device=device) / count) % (1 - 1e-5)
    if sampler == "ln":
        return torch.randn(count, device=device).sigmoid().clamp(max=0.999)
    # Beta(1.5, 1), by inverting its distribution function.
    return (torch.rand(count, device=device) ** (1 / 1.5)).clamp(max=0.999)


def prefix_weights(chunk_length: int, prefix_length: int, delay_steps: int) -> Floats:
    """How hard real-time chunking pulls each row: fully while the old chunk still plays, then less and less."""
    frozen = min(delay_steps, prefix_length)
    share = np.clip((prefix_length - np.arange(chunk_length)) / (prefix_length - frozen + 1), 0, 1)
    return share * np.expm1(share) / (math.e - 1)


def _prefix_gain(time: float, limit: float) -> float:
    return limit if time == 1 else min(limit, (time**2 + (1 - time) ** 2) / (time * (1 - time)))


class FlowerNetwork(nn.Module):
    """`vlm` encodes an observation; `sample` and `loss` take the result."""

    def __init__(self, config: FlowerConfig) -> None:
        super().__init__()
        self.config = config
        self.vlm = VisionLanguageModel(config)
        self.flow = FlowTransformer(config)

    def set_gradient_checkpointing(self, enabled: bool) -> None:
        for module in self.modules():
            if isinstance(module, Stack):
                module.checkpointing = enabled

    def repeated_blocks(self) -> list[nn.Module]:
        """The blocks worth compiling: many of them share each compiled form."""
        tower = self.vlm.vision_tower
        stages = [block for stage in tower.blocks for block in stage.children()]
        return [*tower.convs, *stages, *self.vlm.encoder.layers, *self.flow.blocks]

    def _sampling_batch(self, conditions: FlowConditioning) -> tuple[Tensor, FlowConditioning]:
        """Times [B, steps] and conditions of the rows that the sampler evaluates: twice as many with guidance."""
        steps = self.config.sampling_steps
        rows = conditions if self.config.guidance == 1 else conditions.doubled()
        times = torch.arange(steps, 0, -1, dtype=torch.float32, device=rows.frequency.device) / steps
        return times.expand(len(rows.spaces), -1), rows

    def constant_signals(self, conditions: FlowConditioning) -> Tensor | None:
        """The AdaLN signals for `sample`, if no observation changes them."""
        if conditions.state is not None or self.config.pooled_context != "none":
            return None
        times, rows = self._sampling_batch(conditions)
        return self.flow.signals(self.flow.global_condition(times, rows), rows.spaces)

    def sample(
        self,
        encoded: Encoded,
        conditions: FlowConditioning,
        noise: Tensor,
        prefix: tuple[Tensor, Tensor] | None = None,
        signals: Tensor | None = None,
    ) -> Tensor:
        """Normalised actions [B, H, A], by Euler steps from `noise`.

        `prefix` is the actions to continue and their weights, both [B, H, A]. A weight of zero has no effect.
        """
        config, count = self.config, self.config.sampling_steps
        times, rows = self._sampling_batch(conditions)
        guided = config.guidance != 1
        if guided:
            encoded = encoded.and_without_text(config.guidance_start)
        actions = noise * conditions.valid[:, None]
        for index, step in enumerate(self.flow.prepare(times, encoded, rows, signals)):
            velocity = self.flow(actions.repeat(2, 1, 1) if guided else actions, step, rows)
            if guided:
                with_text, without_text = velocity.chunk(2)
                velocity = without_text + config.guidance * (with_text - without_text)
            if prefix is not None:
                # Real-time chunking with an identity Jacobian, so that it needs no backward pass.
                time, (target, weights) = (count - index) / count, prefix
                velocity = velocity - _prefix_gain(time, count) * weights * (target - (actions - time * velocity))
            actions = actions - velocity / count
        return actions.clamp(-1, 1)

    def loss(
        self,
        encoded: Encoded,
        conditions: FlowConditioning,
        target: Tensor,
        times: Tensor,
        noise: Tensor | None = None,
        valid_steps: Tensor | None = None,
    ) -> Tensor:
        """The mean squared error of the velocity over all valid entries of `target` [B, H, A].

        `times` is [B] or [B, draws], for several noise draws from one encoding; `noise` then has B * draws rows.
        `valid_steps` [B, H] is 0 for trailing rows without a target, which causal attention keeps from the others.
        """
        draws = times.numel() // len(target)
        rows = conditions.each_repeated(draws)
        valid = conditions.valid[:, None].expand_as(target)
        if valid_steps is not None:
            valid = valid * valid_steps[..., None]
        target, valid = (target * valid).repeat_interleave(draws, 0), valid.repeat_interleave(draws, 0)
        noise = (torch.randn_like(target) if noise is None else noise) * valid
        times = times.reshape(-1, 1)
        (step,) = self.flow.prepare(times, encoded, rows)
        velocity = self.flow(torch.lerp(target, noise, times[..., None]), step, rows)
        return ((noise - target - velocity).square() * valid).sum() / valid.sum().clamp(min=1)
