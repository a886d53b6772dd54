"""FLOWER as a Policy: checks and batches observations, runs the network, and restores the data's units."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.accel.cuda_graphs import MAX_BATCH, Arrays, EagerRunner, Runner
from flower_vla_ros.models.accel.tiers import FastPath
from flower_vla_ros.models.flower.checkpoint import PolicyVariant, check_sequence
from flower_vla_ros.models.flower.flow import FlowConditioning
from flower_vla_ros.models.flower.network import FlowerNetwork, prefix_weights
from flower_vla_ros.models.flower.text import fill_prompt, tokenize
from flower_vla_ros.models.images import resize
from flower_vla_ros.policy import (
    ActionChunk,
    Floats,
    Image,
    Observation,
    Policy,
    PolicyRequest,
    PolicySpec,
    checked_image,
    newest_frame,
)

PUBLISHED_IMAGE_SIZES = (112, 224)


class ChunkProgram:
    """From uint8 frames to normalised actions, wholly on the device."""

    def __init__(self, network: FlowerNetwork, entry: PolicyVariant) -> None:
        self.network = network
        self.device = network.vlm.flow_vector.device
        self.views = [f"view{index}" for index in range(len(entry.spec.cameras))]
        self.state_width = network.config.state_widths[entry.spec.action_space] if entry.spec.state else 0
        self.conditions = FlowConditioning(
            (entry.spec.action_space,),
            torch.tensor([entry.frequency], device=self.device),
            torch.from_numpy(entry.valid(network.config)[None]).to(self.device),
        )
        self.signals: Tensor | None = None

    def hoist(self) -> None:
        """Computes once what no observation changes, and frees the weights that did."""
        if not self.state_width:
            with torch.inference_mode():
                self.signals = self.network.constant_signals(self.conditions)
        if self.signals is not None:
            self.network.flow.drop_signal_layers()

    def __call__(self, inputs: dict[str, Tensor], image_size: int) -> Tensor:
        frames = torch.cat([resize(inputs[view], image_size, self.network.config.resize) for view in self.views], 1)
        encoded = self.network.vlm(frames, inputs["input_ids"], inputs["text_mask"])
        conditions = replace(self.conditions.each_repeated(len(frames)), state=inputs.get("state"))
        signals = self.signals
        if signals is not None:
            signals = signals[:, :, :, None].expand(-1, -1, -1, len(frames), -1).flatten(2, 3)
        prefix = inputs["prefix"], inputs["prefix_weights"]
        return self.network.sample(encoded, conditions, inputs["noise"], prefix, signals)


class FlowerPolicy(Policy):
    fast_path: FastPath | None = None

    def __init__(
        self,
        network: FlowerNetwork,
        tokenizer: Tokenizer,
        entry: PolicyVariant,
        *,
        truncate: bool = False,
        image_size_known: bool = True,
    ) -> None:
        self.network, self.tokenizer, self.entry = network, tokenizer, entry
        self._truncate, self._image_size_known = truncate, image_size_known
        self._shape = (entry.spec.chunk_length, network.config.action_dim)
        width = network.config.action_heads[entry.spec.action_space]
        # A checkpoint that does not state its image size takes it from the frames, so it needs them whole.
        spec = entry.spec.with_square_images(network.config.resize if image_size_known else None)
        self._spec = spec.model_copy(
            update={"noise_shape": self._shape, "continues_prefix": True, "action_width": width}
        )
        self.program = ChunkProgram(network, entry)
        self.runner: Runner = EagerRunner(self.program, self.program.device)

    @property
    def spec(self) -> PolicySpec:
        return self._spec

    def check_instruction(self, instruction: str, *, ask_server: bool = False) -> None:
        self._tokenized(instruction)

    def model_view(self, image: Image, camera: str | None = None) -> Image:
        frame = newest_frame(checked_image(camera or self.spec.cameras[0], image))
        return resize(torch.from_numpy(frame.copy()), self.spec.image_size, self.network.config.resize).numpy()

    def infer(self, requests: Sequence[PolicyRequest]) -> list[ActionChunk]:
        rows, origins, alike = [], [], defaultdict(list)
        for index, request in enumerate(requests):
            row = self._observed(request.observation)
            origins.append(self.entry.origin(request.observation.state))
            row |= self.sampler_inputs(request.noise, request.prefix, request.delay_steps, origins[index])
            rows.append(row)
            alike[tuple(row[view].shape for view in self.program.views)].append(index)
        chunks: dict[int, Floats] = {}
        for shapes, indices in alike.items():
            size = self._image_size(shapes)
            for start in range(0, len(indices), MAX_BATCH):
                batch = indices[start : start + MAX_BATCH]
                chunks.update(zip(batch, self.run([rows[index] for index in batch], size), strict=True))
        actions = (self.entry.output_actions(chunks[index]) + origin for index, origin in enumerate(origins))
        return [ActionChunk(chunk, self.spec.action_names) for chunk in actions]

    def run(self, rows: Sequence[Arrays], image_size: int) -> Floats:
        """Normalised actions [B, H, A] for rows of the same shapes."""
        arrays = {name: np.array([row[name] for row in rows], order="C") for name in rows[0]}
        if self.network.config.hides_padding and not self.runner.fixed_shapes:
            length = arrays["text_mask"].sum(1).max()
            arrays |= {name: arrays[name][:, :length] for name in ("input_ids", "text_mask")}
        return self.runner(arrays, image_size)

    def _image_size(self, shapes: Sequence[tuple[int, ...]]) -> int:
        size = self.spec.image_size
        if not self._image_size_known:
            sides = {side for shape in shapes for side in shape[1:3]}
            if len(sides) == 1 and sides.issubset(PUBLISHED_IMAGE_SIZES):
                (size,) = sides
            # The pretraining code resizes to one size only, while the fine-tuning code's differ.
            elif self.network.config.variant != "pret":
                raise FlowerError(
                    "The checkpoint's config does not say what size its images are resized to, and these have the "
                    f"shapes {list(shapes)}. Load it with image_size= or preset=."
                )
        check_sequence(self.network.config, size, sum(shape[0] for shape in shapes))
        return size

    def _tokenized(self, instruction: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        prompt = fill_prompt(self.entry.prompt, instruction)
        return tokenize(self.tokenizer, [prompt], self.network.config.text_length, truncate=self._truncate)

    def _observed(self, observation: Observation) -> dict[str, NDArray[Any]]:
        spec, row = self.spec, dict[str, NDArray[Any]]()
        for view, role in zip(self.program.views, spec.cameras, strict=True):
            image = observation.images[role]
            row[view] = np.broadcast_to(image, (spec.frames, *image.shape)) if image.ndim == 3 else image
        ids, mask = self._tokenized(observation.instruction)
        row["input_ids"], row["text_mask"] = ids[0], mask[0]
        if observation.state is not None:
            row["state"] = self.entry.model_state(observation.state, self.program.state_width)
        return row

    def sampler_inputs(
        self, noise: Floats | None, prefix: Floats | None, delay_steps: int, origin: Floats | float
    ) -> dict[str, NDArray[Any]]:
        steps, action_dim = self._shape
        if noise is None:
            noise = np.random.default_rng().standard_normal(self._shape, np.float32)
        target, weights = np.zeros((2, steps, action_dim), np.float32)
        if prefix is not None:
            target[: len(prefix)] = self.entry.model_actions(prefix - origin, action_dim).clip(-1, 1)
            weights[:, self.entry.columns] = prefix_weights(steps, len(prefix), delay_steps)[:, None]
        return {"noise": np.asarray(noise, np.float32), "prefix": target, "prefix_weights": weights}
