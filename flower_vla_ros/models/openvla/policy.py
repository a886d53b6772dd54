"""OpenVLA as a Policy: one image and an instruction give a chunk of one action."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer

from flower_vla_ros.errors import NoActionError
from flower_vla_ros.models.accel.tiers import FastPath
from flower_vla_ros.models.openvla.decoding import Decoder
from flower_vla_ros.models.openvla.policy_spec import Catalogue, PolicyVariant
from flower_vla_ros.models.openvla.preprocessing import evaluation_steps
from flower_vla_ros.models.openvla.text import ActionTokens, Ids, fill_prompt, prompt_ids
from flower_vla_ros.policy import (
    ActionChunk,
    Image,
    Observation,
    Policy,
    PolicyRequest,
    PolicySpec,
    checked_image,
    newest_frame,
)


class OpenVlaPolicy(Policy):
    fast_path: FastPath | None = None

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer, catalogue: Catalogue, entry: PolicyVariant) -> None:
        self.decoder, self.tokenizer, self.entry, self._catalogue = decoder, tokenizer, entry, catalogue
        # Its own steps, and Pillow's resize, must start from the whole frame to give the authors' pixels.
        self._spec = entry.spec.with_square_images(None, turn_180="rotate" in entry.image_steps)
        self.action_tokens = ActionTokens(decoder.network.config.action_ids)
        self.draft: Ids | None = None
        """The previous action's tokens, which change only how long the next takes. None decodes one by one."""
        self._for_http: dict[str | None, OpenVlaPolicy] = {}
        if catalogue.options.fast:
            self.draft = self.action_tokens.encode(np.zeros(len(entry.spec.actions)))

    @property
    def spec(self) -> PolicySpec:
        return self._spec

    def for_http(self, unnorm_key: str | None) -> "OpenVlaPolicy":
        """The same network as the authors' server runs it: with these statistics, and with no image steps."""
        if unnorm_key not in self._for_http:
            entry = self.entry
            if unnorm_key is not None and unnorm_key != self._catalogue.options.stats:
                entry = self._catalogue.named(unnorm_key)
            plain = replace(entry, image_steps=())
            self._for_http[unnorm_key] = OpenVlaPolicy(self.decoder, self.tokenizer, self._catalogue, plain)
        return self._for_http[unnorm_key]

    def check_instruction(self, instruction: str, *, ask_server: bool = False) -> None:
        self.decoder.checked_length([self.prompt_ids(instruction)], len(self.spec.actions))

    def model_view(self, image: Image, camera: str | None = None) -> Image:
        frame = newest_frame(checked_image(camera or self.spec.cameras[0], image))
        return self.decoder.processor.view(evaluation_steps(frame, self.entry.image_steps, self.spec.image_size))

    def prompt_ids(self, instruction: str) -> list[int]:
        return prompt_ids(self.tokenizer, fill_prompt(self.entry.prompt, instruction))

    def generate(self, observations: Sequence[Observation]) -> Ids:
        """[observations, dimensions] token ids, which need not be actions."""
        prompts = [self.prompt_ids(observation.instruction) for observation in observations]
        views = [self.model_view(observation.images[self.spec.cameras[0]]) for observation in observations]
        tokens = self.decoder.generate(views, prompts, len(self.spec.actions), self.draft)
        if self.draft is not None:
            self.draft = tokens[-1]
        return tokens

    def infer(self, requests: Sequence[PolicyRequest]) -> list[ActionChunk]:
        return [self._chunk(tokens) for tokens in self.generate([request.observation for request in requests])]

    def _chunk(self, tokens: Ids) -> ActionChunk:
        ids, end = self.action_tokens.ids, self.decoder.network.config.llama.eos_token_id
        for name, token in zip(self.spec.action_names, tokens.tolist(), strict=True):
            if token not in ids:
                # The authors' code would clip it, and so move the robot at full scale.
                what = "ended its answer early" if token == end else "left the action range"
                raise NoActionError(
                    f"OpenVLA {what}: for {name} it gave the token {token}, and actions are {ids[0]} to {ids[-1]}. "
                    "Check the instruction, the camera's view and the checkpoint's preset."
                )
        actions = self.entry.statistics.restore(self.action_tokens.decode(tokens), np.float64)
        return ActionChunk(actions[None], self.spec.action_names)
