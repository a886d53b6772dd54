"""Instructions to token ids, and action tokens to and from the range -1 to 1."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tokenizers import Tokenizer

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.tokens import PLACEHOLDER, encode
from flower_vla_ros.policy import Floats, checked_instruction

Ids = NDArray[np.int64]
WORD_START_ID = 29871
"""In training, a space stood between the prompt and the action."""
_QUESTION = f"What action should the robot take to {PLACEHOLDER}?"
PROMPTS = {
    "openvla": f"In: {_QUESTION}\nOut:",
    "v01": "A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, "
    f"detailed, and polite answers to the user's questions. USER: {_QUESTION} ASSISTANT:",
}


def prompt_template(prompt: str) -> str:
    """The template for `prompt`, which is either the name of a style or a template itself."""
    template = PROMPTS.get(prompt, prompt)
    if PLACEHOLDER not in template:
        raise FlowerError(f"prompt is {prompt!r}. Choose one of {list(PROMPTS)}, or a template with {PLACEHOLDER}.")
    return template


def fill_prompt(template: str, instruction: str) -> str:
    return template.replace(PLACEHOLDER, checked_instruction(instruction).lower())


def prompt_ids(tokenizer: Tokenizer, prompt: str) -> list[int]:
    ids = encode(tokenizer, prompt).ids
    return ids if ids[-1:] == [WORD_START_ID] else [*ids, WORD_START_ID]


class ActionTokens:
    """There is one id for each edge of a bin, so one more than there are bins. A higher id means a lower value."""

    def __init__(self, ids: range) -> None:
        self.ids = ids
        self._edges = np.linspace(-1, 1, len(ids))
        self.centres = (self._edges[:-1] + self._edges[1:]) / 2

    def encode(self, values: ArrayLike) -> Ids:
        return self.ids.stop - np.digitize(np.clip(np.asarray(values), -1, 1), self._edges)

    def decode(self, ids: ArrayLike) -> Floats:
        """Converts ids to values.

        Like the authors' code, it clips any other id to the nearest end of the range, so check the ids first.
        """
        return self.centres[np.clip(self.ids.stop - 1 - np.asarray(ids), 0, len(self.centres) - 1)]
