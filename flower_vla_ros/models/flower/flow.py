"""The flow transformer: noisy actions and a time to a velocity, given the encoded observation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from flower_vla_ros.models.attention import aligned, hiding
from flower_vla_ros.models.flower.config import FlowerConfig
from flower_vla_ros.models.flower.layers import ContextProjection, FlowBlock, Mlp, RMSNorm, ScalarEmbedder, standardise
from flower_vla_ros.models.flower.stack import Stack
from flower_vla_ros.models.flower.vlm import Encoded

SHARED_ADALN = "shared"


@dataclass(frozen=True)
class FlowConditioning:
    """What each row of a batch is asked for, apart from its images and text."""

    spaces: tuple[str, ...]
    """Names, not a tensor, so that choosing the heads never waits for the GPU."""
    frequency: Tensor
    """[B]"""
    valid: Tensor
    """[B, A]: 1 for the columns that the robot has. The others are zero in noise and velocity, and carry no loss."""
    state: Tensor | None = None
    """[B, at least the widest state encoder], normalised. None leaves the state out."""

    def each_repeated(self, count: int) -> "FlowConditioning":
        spaces = tuple(space for space in self.spaces for _ in range(count))
        return self._mapped(spaces, lambda rows: _each_repeated(rows, count))

    def doubled(self) -> "FlowConditioning":
        return self._mapped(2 * self.spaces, lambda rows: torch.cat([rows, rows]))

    def _mapped(self, spaces: tuple[str, ...], change: Callable[[Tensor], Tensor]) -> "FlowConditioning":
        state = None if self.state is None else change(self.state)
        return FlowConditioning(spaces, change(self.frequency), change(self.valid), state)


@dataclass(frozen=True)
class Step:
    """All that one evaluation needs and that does not depend on the noisy actions."""

    signals: Tensor
    """[blocks, B, 6D]"""
    memory: Sequence[tuple[Tensor, Tensor] | None]
    bias: Tensor


def _by_space(spaces: Sequence[str], x: Tensor, head: Callable[[str, Tensor], Tensor]) -> Tensor:
    """Sends each row of `x` through the head of its own action space."""
    names = sorted(set(spaces))
    if len(names) == 1:
        return head(names[0], x)
    groups = [[row for row, space in enumerate(spaces) if space == name] for name in names]
    order = torch.tensor([row for rows in groups for row in rows], device=x.device)
    return torch.cat([head(name, x[rows]) for name, rows in zip(names, groups, strict=True)])[order.argsort()]


class FlowTransformer(Stack):
    def __init__(self, config: FlowerConfig) -> None:
        super().__init__()
        self.config = config
        width, spaces = config.width, config.action_heads
        self.action_encoders = nn.ModuleDict({name: Mlp(columns, width) for name, columns in spaces.items()})
        self.action_decoders = nn.ModuleDict({name: nn.Linear(width, columns) for name, columns in spaces.items()})
        self.state_encoders = nn.ModuleDict(
            {name: Mlp(inputs, width, config.dropout.state) for name, inputs in config.state_widths.items()}
        )
        self.adaln = nn.ModuleDict(
            {
                name: nn.Linear(width, 6 * width, False)
                for name in (spaces if config.adaln_per_space else [SHARED_ADALN])
            }
        )
        for weight in self.adaln.parameters():
            nn.init.zeros_(weight)
        self.t_embedder = ScalarEmbedder(width, scale=1000, period=10000)
        self.frequency_embedder = ScalarEmbedder(width, scale=1, period=1000)
        self.cond_norm = RMSNorm(config.encoder.width, config.rms_norm)
        self.cond_linear = nn.Linear(config.encoder.width, width, bias=False)
        if config.cross_attention:
            self.context = ContextProjection(config)
        if config.positions == "learned":
            self.positions = nn.Parameter(0.1 * torch.randn(config.max_chunk_length, width))
        self.blocks = nn.ModuleList(FlowBlock(config) for _ in range(config.layers))

    @property
    def dtype(self) -> torch.dtype:
        return self.cond_norm.weight.dtype

    def global_condition(self, times: Tensor, conditions: FlowConditioning) -> Tensor:
        """[B, steps] to [B, steps, D], before any pooled context is added."""
        condition = standardise(self.t_embedder(times, self.dtype))
        condition = condition + standardise(self.frequency_embedder(conditions.frequency, self.dtype))[:, None]
        if conditions.state is None:
            return condition
        return condition + _by_space(conditions.spaces, conditions.state.to(self.dtype), self._state)[:, None]

    def _state(self, space: str, state: Tensor) -> Tensor:
        if space not in self.state_encoders:
            return state.new_zeros(len(state), self.config.width)
        return standardise(self.state_encoders[space](state[:, : self.config.state_widths[space]])).to(state.dtype)

    def signals(self, condition: Tensor, spaces: Sequence[str]) -> Tensor:
        """Every block's AdaLN signal at every step: [B, steps, D] to [steps, blocks, B, 6D]."""
        active = F.silu(condition)
        owners = spaces if self.config.adaln_per_space else [SHARED_ADALN]
        shared = _by_space(owners, active, lambda name, rows: self.adaln[name](rows))
        own = torch.stack([block.get_submodule("adaln")(active) for block in self.blocks])
        return rearrange(own + shared, "block b step d -> step block b d").contiguous()

    def drop_signal_layers(self) -> None:
        """From then on, `prepare` must be given its signals."""
        for owner in (self, *self.blocks):
            del owner.adaln

    def prepare(
        self, times: Tensor, encoded: Encoded, conditions: FlowConditioning, signals: Tensor | None = None
    ) -> list[Step]:
        """One step for each column of `times`. There may be several consecutive rows for each observation.

        Without a state or a pooled context, `signals` are the same for every observation and can be passed in.
        """
        config, mask = self.config, encoded.mask
        context = self.cond_linear(self.cond_norm(encoded.features))
        # The pret variant adds its mask of zeros and ones to the logits, which hides nothing.
        bias = hiding(mask[:, None, None] == 0, mask.dtype) if config.hides_padding else aligned(mask[:, None, None])
        draws = len(times) // len(context)
        if signals is None:
            condition = self.global_condition(times, conditions)
            if config.pooled_context != "none":
                condition = condition + _each_repeated(self._pooled(context, mask), draws)[:, None]
            signals = self.signals(condition, conditions.spaces)
            if config.pooled_context == "readout" and config.variant == "pret":
                # Its authors add in place, so the condition replaces the first context token.
                rest, bias = _each_repeated(context[:, 1:], draws), aligned(_each_repeated(bias, draws))
                contexts = (torch.cat([first, rest], 1) for first in condition.split(1, 1))
                return [Step(signal, self._memory(own), bias) for signal, own in zip(signals, contexts, strict=True)]
        memory = self._memory(context)
        return [Step(signal, memory, bias) for signal in signals]

    def _pooled(self, context: Tensor, mask: Tensor) -> Tensor:
        if self.config.pooled_context == "readout":
            return context[:, 0]
        if self.config.hides_padding:
            return ((context * mask[..., None]).sum(1) / mask.float().sum(1, keepdim=True)).to(context.dtype)
        return context.mean(1)

    def _memory(self, context: Tensor) -> Sequence[tuple[Tensor, Tensor] | None]:
        return self.context(context) if self.config.cross_attention else [None] * self.config.layers

    def forward(self, noisy: Tensor, step: Step, conditions: FlowConditioning) -> Tensor:
        """The float32 velocity [B, H, A]."""
        x = _by_space(conditions.spaces, noisy.to(self.dtype), self._encode)
        if self.config.positions == "learned":
            x = x + self.positions[: x.shape[1]]
        for block, signal, memory in zip(self.blocks, step.signals, step.memory, strict=True):
            x = self.run(block, x, signal, memory, step.bias)
        return _by_space(conditions.spaces, x, self._decode).float() * conditions.valid[:, None]

    def _encode(self, space: str, noisy: Tensor) -> Tensor:
        return self.action_encoders[space](noisy[..., : self.config.action_heads[space]])

    def _decode(self, space: str, x: Tensor) -> Tensor:
        return F.pad(self.action_decoders[space](x), (0, self.config.action_dim - self.config.action_heads[space]))


def _each_repeated(rows: Tensor, count: int) -> Tensor:
    return rows[:, None].expand(-1, count, *rows.shape[1:]).flatten(0, 1)
