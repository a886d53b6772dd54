"""Puts an OpenVLA policy on the fast path, and checks it against the plain one."""

import weakref
from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import nn

from flower_vla_ros.models.accel.cuda_graphs import NewRunner, padded_batch
from flower_vla_ros.models.accel.self_test import PROBES, Probe, SelfTest, Variation, other_images, probe_image
from flower_vla_ros.models.accel.tiers import FastPath, Tier, TierOptions, log_choice
from flower_vla_ros.models.openvla.decoding import Decoder
from flower_vla_ros.models.openvla.policy import OpenVlaPolicy
from flower_vla_ros.policy import Floats

_INSTRUCTION = "lift the pot"


def _logits(decoder: Decoder, probes: Sequence[Probe]) -> Floats:
    """After given tokens, since rounding may tip a close choice and with it every later one."""
    views, prompts = [probe["view"] for probe in probes], [probe["prompt"].tolist() for probe in probes]
    return decoder.action_logits(views, prompts, np.stack([probe["tokens"] for probe in probes]))


class OpenVlaFastPath(FastPath):
    family = "OpenVLA"

    def __init__(self, policy: OpenVlaPolicy, options: TierOptions, *, large: bool) -> None:
        super().__init__(policy.decoder.network.device, policy.decoder.network.dtype, options, large=large)
        # The decoder owns this, and a cycle would keep the weights in memory after the policy has been dropped.
        self._decoder: Decoder = weakref.proxy(policy.decoder)
        self._spec, self._action_tokens = policy.spec, policy.action_tokens
        self.prompt = policy.prompt_ids(_INSTRUCTION)

    def blocks(self) -> list[nn.Module]:
        return self._decoder.network.repeated_blocks()

    def run_with(self, new_runner: NewRunner) -> None:
        self._decoder.run_with(new_runner)

    def before_batch(self, rows: int, prompt_length: int) -> None:
        batch = padded_batch(rows)
        self.check_once(self.shape(batch, prompt_length), partial(self.self_test, batch, prompt_length))

    def shape(self, batch: int, prompt_length: int) -> tuple[int, int]:
        """What decides a pair of graphs."""
        return batch, self._decoder.graph_length(prompt_length, len(self._spec.actions))

    def self_test(self, batch: int, prompt_length: int) -> SelfTest:
        decoder, count = self._decoder, len(self._spec.actions)
        probes = [self._probe(seed, prompt_length) for seed in range(PROBES)]
        if self.tier is Tier.EAGER:
            # There is nothing to compare, and on a CPU each pass takes seconds.
            return SelfTest(partial(_logits, decoder), probes, None, [other_images("view")], self.dtype, [batch])
        plain = Decoder(decoder.network, decoder.processor, prompt_length + count)
        expected = np.concatenate([_logits(plain, [probe]) for probe in probes])
        # bfloat16 rounds in proportion to the largest.
        scale = np.abs(expected).max() or 1
        settled = count // 2
        other_draft = Variation(
            lambda probe: {**probe, "tokens": np.r_[probe["tokens"][:settled], np.roll(probe["tokens"][settled:], 1)]},
            alters=False,
            fault="On a probe input the fast path lets a token see later ones, so it has lost its causal mask.",
            rows=slice(settled + 1),
        )
        variations = [other_images("view"), other_draft]
        return SelfTest(
            lambda rows: _logits(decoder, rows) / scale, probes, expected / scale, variations, self.dtype, [batch]
        )

    def _probe(self, seed: int, prompt_length: int) -> Probe:
        """The prompts' lengths differ only where that keeps them in one graph with a prompt of `prompt_length`."""
        size, count, random = self._spec.image_size, len(self._spec.actions), np.random.default_rng(seed)
        if self.shape(1, shorter := max(prompt_length - seed, 1)) == self.shape(1, prompt_length):
            prompt_length = shorter
        start, *words = self.prompt
        prompt = np.r_[start, np.resize(np.roll(words, seed), prompt_length - 1)]
        return {
            "view": probe_image(size, size, seed),
            "prompt": prompt,
            "tokens": self._action_tokens.encode(random.uniform(-1, 1, count)),
        }


def accelerate(policy: OpenVlaPolicy, options: TierOptions, *, large: bool) -> None:
    decoder = policy.decoder
    if not options.fast:
        log_choice(OpenVlaFastPath.family, decoder.network.device, decoder.network.dtype, Tier.EAGER)
        return
    policy.fast_path = path = OpenVlaFastPath(policy, options, large=large)
    prompt_length = len(path.prompt)
    path.start(path.shape(1, prompt_length), path.self_test(1, prompt_length))
    decoder.before_batch = path.before_batch
