"""Greedy decoding: one token a pass, or by checking a draft of the whole action in each pass."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.accel.cuda_graphs import EagerRunner, NewRunner, padded_batch
from flower_vla_ros.models.openvla.network import OpenVlaNetwork
from flower_vla_ros.models.openvla.preprocessing import Processor
from flower_vla_ros.models.openvla.text import Ids
from flower_vla_ros.policy import Floats, Image

BATCH_POSITIONS = 2560
"""The cache that a batch may use: eight usual prompts, and 1.25 GiB in the 7 B model."""
LENGTH_STEP = 64


class PassProgram:
    """One pass of the network, wholly on the device. Passes of every shape share the memory of one cache."""

    def __init__(self, network: OpenVlaNetwork, processor: Processor, capacity: int) -> None:
        self.network, self.processor, self.capacity = network, processor, capacity
        llama = network.config.llama
        size = capacity * llama.num_key_value_heads * llama.head_size
        self._memory = [network.llama.norm.weight.new_empty(size) for _ in range(2 * llama.num_hidden_layers)]

    def __call__(self, inputs: dict[str, Tensor], stage: Literal["begin", "extend"], length: int) -> Tensor:
        """[B, positions, 1 + bins]: the most likely id of the whole vocabulary, then the action tokens' logits."""
        config, ids, positions = self.network.config, inputs["ids"], inputs["positions"]
        shape = (len(ids), config.llama.num_key_value_heads, length, config.llama.head_size)
        views = [memory[: math.prod(shape)].view(shape) for memory in self._memory]
        cache = list(zip(views[::2], views[1::2], strict=True))
        if stage == "begin":
            logits = self.network.begin(self.processor.pixels(inputs["views"]), ids, positions, cache)
        else:
            logits = self.network.extend(ids, positions, cache)
        actions = logits[..., config.action_ids.start : config.action_ids.stop]
        return torch.cat([logits.argmax(-1, keepdim=True).float(), actions.float()], -1)


class Decoder:
    """Any thread may call it."""

    def __init__(self, network: OpenVlaNetwork, processor: Processor, usual_tokens: int) -> None:
        """Prompts of up to `usual_tokens`, with their action, share one graph."""
        self.network, self.processor = network, processor
        self.accepts_drafts = True
        """False makes every pass that a wholly wrong draft would need, for the benchmark."""
        self.passes = 0
        """Of Llama, for the last batch."""
        self.usual_length = math.ceil((network.config.patches + usual_tokens) / LENGTH_STEP) * LENGTH_STEP
        self.before_batch: Callable[[int, int], None] = lambda *_: None
        """Is told the number of rows and the longest prompt's length, for the fast path's self-test."""
        self._lock = threading.RLock()
        self.run_with(EagerRunner)

    def run_with(self, new_runner: NewRunner, capacity: int | None = None) -> None:
        """Starts afresh, with a cache of `capacity` positions. A graph holds its cache's address, so none is kept."""
        self.program = PassProgram(self.network, self.processor, capacity or self.usual_length)
        self.runner, self._new_runner = new_runner(self.program, self.network.device), new_runner

    def generate(self, views: Sequence[Image], prompts: Sequence[list[int]], count: int, draft: Ids | None) -> Ids:
        """[B, count] tokens. `draft` is a guess at them, which changes only the time; None decodes one by one."""
        rows = 1 << (max(BATCH_POSITIONS // self.checked_length(prompts, count), 1).bit_length() - 1)
        batches = []
        with self._lock:
            for start in range(0, len(views), rows):
                own = prompts[start:][:rows]
                self.before_batch(len(own), max(map(len, own)))
                first, positions, length = self._begin(views[start:][:rows], own, count)
                tokens = np.zeros((len(first), count), np.int64)
                tokens[:, 0], self.passes = first[:, 0, 0], 1
                if draft is None:
                    self._one_by_one(tokens, positions, length)
                else:
                    tokens[:, 1:] = draft[1:]
                    self._by_drafts(tokens, positions, length)
                batches.append(tokens)
        return np.concatenate(batches)

    def action_logits(self, views: Sequence[Image], prompts: Sequence[list[int]], tokens: Ids) -> Floats:
        """[B, count, bins]: at each of `tokens`, [B, count], given those before it."""
        with self._lock:
            first, positions, length = self._begin(views, prompts, tokens.shape[1])
            rest = [self._extend(tokens[:, :-1], positions, length)] if tokens.shape[1] > 1 else []
        return np.concatenate([first, *rest], 1)[..., 1:]

    def checked_length(self, prompts: Sequence[list[int]], count: int) -> int:
        """The cache's positions for each row. The last token is never fed back."""
        config, longest = self.network.config, max(map(len, prompts))
        length = config.patches + longest + count - 1
        if (excess := length - config.llama.max_position_embeddings) > 0:
            raise FlowerError(
                f"The prompt has {longest} tokens, and the model reads {longest - excess}. Shorten the instruction."
            )
        return self.graph_length(longest, count) if self.runner.fixed_shapes else length

    def graph_length(self, prompt_length: int, count: int) -> int:
        """The cache's length in the graphs that serve such a prompt."""
        length = self.network.config.patches + prompt_length + count - 1
        return self.usual_length if length <= self.usual_length else 1 << (length - 1).bit_length()

    def _begin(self, views: Sequence[Image], prompts: Sequence[list[int]], count: int) -> tuple[Floats, Ids, int]:
        """The first pass's output, the positions of the tokens that are fed back, and the cache's length."""
        length, patches = self.checked_length(prompts, count), self.network.config.patches
        if (needed := length * padded_batch(len(views))) > self.program.capacity:
            self.run_with(self._new_runner, max(needed, BATCH_POSITIONS))
        ids = np.array([prompt + [0] * (length - patches - len(prompt)) for prompt in prompts], np.int64)
        last = np.array([[patches + len(prompt) - 1] for prompt in prompts], np.int64)
        first = self.runner({"views": np.stack(views), "ids": ids, "positions": last}, "begin", length)
        return first, last + np.arange(1, count), length

    def _extend(self, ids: Ids, positions: Ids, length: int) -> Floats:
        self.passes += 1
        return self.runner({"ids": ids.copy(), "positions": positions.copy()}, "extend", length)

    def _one_by_one(self, tokens: Ids, positions: Ids, length: int) -> None:
        for index in range(positions.shape[1]):
            tokens[:, index + 1] = self._extend(tokens[:, [index]], positions[:, [index]], length)[:, 0, 0]

    def _by_drafts(self, tokens: Ids, positions: Ids, length: int) -> None:
        """Each pass's outputs are the next draft. A pass settles one more token at least, and all if it changes none.

        Every pass has the same shape, settled tokens included. So the same kernels compute a token whatever the
        draft was, and not even bfloat16's rounding depends on it.
        """
        for _ in range(positions.shape[1]):
            fed = tokens[:, :-1].copy()
            tokens[:, 1:] = self._extend(fed, positions, length)[..., 0]
            if self.accepts_drafts and np.array_equal(fed, tokens[:, :-1]):
                break
