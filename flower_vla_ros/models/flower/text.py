"""Instructions to prompts, and prompts to token ids."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.tokens import PLACEHOLDER, encode, open_tokenizer, train_on_bytes
from flower_vla_ros.policy import checked_instruction

SPECIAL_TOKENS = ("<s>", "<pad>", "</s>", "<unk>")
PAD_ID, UNKNOWN_ID = 1, 3
BART_VOCABULARY = 50265
FLORENCE_TAGS = (
    *("<od>", "</od>", "<ocr>", "</ocr>"),
    *(f"<loc_{index}>" for index in range(1000)),
    *("<cap>", "</cap>", "<ncap>", "</ncap>", "<dcap>", "</dcap>", "<grounding>", "</grounding>", "<seg>", "</seg>"),
    *("<sep>", "<region_cap>", "</region_cap>", "<region_to_desciption>", "</region_to_desciption>"),
    *("<proposal>", "</proposal>", "<poly>", "</poly>", "<and>"),
)


def prompt_template(robot: str, space: str, arms: int = 1) -> str:
    """The authors' template. They trained with the two spaces before `Task`."""
    return f"Agent Type: {arms}-arm {robot}, Action Space: {space},  Task Instruction: {PLACEHOLDER}"


def fill_prompt(template: str, instruction: str) -> str:
    lines = template.replace(PLACEHOLDER, checked_instruction(instruction)).strip().split("\n")
    return " ".join(line.strip() for line in lines)


def read_tokenizer(path: Path) -> Tokenizer:
    """BART's tokenizer becomes Florence-2's, which differs only by its tags."""
    tokenizer = open_tokenizer(path)
    if tokenizer.get_vocab_size() == BART_VOCABULARY:
        tokenizer.add_special_tokens(list(FLORENCE_TAGS))
    return tokenizer


def _with_markers(tokenizer: Tokenizer) -> Tokenizer:
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)])
    return tokenizer


def word_tokenizer(prompts: Iterable[str]) -> Tokenizer:
    """One token for each word of `prompts`, for training from scratch. It ignores case and punctuation."""
    normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    splitter = pre_tokenizers.Split(Regex(r"\W+"), "removed")
    words = {word for prompt in prompts for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(prompt))}
    vocabulary = {word: index for index, word in enumerate([*SPECIAL_TOKENS, *sorted(words)])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=SPECIAL_TOKENS[UNKNOWN_ID]))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    return _with_markers(tokenizer)


def byte_tokenizer(prompts: Iterable[str]) -> Tokenizer:
    """A tokenizer for generated weights that needs no download.

    It accepts any text, and has one token for each word of `prompts`.
    """
    return _with_markers(train_on_bytes(prompts, SPECIAL_TOKENS))


def _token_ids(tokenizer: Tokenizer, prompt: str, length: int, truncate: bool) -> list[int]:
    encoding = encode(tokenizer, prompt)
    ids = encoding.ids
    if UNKNOWN_ID in ids and isinstance(tokenizer.model, models.WordLevel):
        unknown = [prompt[slice(*span)] for span, id_ in zip(encoding.offsets, ids, strict=True) if id_ == UNKNOWN_ID]
        known = ", ".join(sorted(tokenizer.get_vocab().keys() - set(SPECIAL_TOKENS)))
        raise FlowerError(f"This policy never learned {unknown}. Word the instruction with these only: {known}.")
    if len(ids) <= length:
        return ids
    if not truncate:
        lost = prompt[encoding.offsets[length - 1][0] :]
        raise FlowerError(
            f"The prompt has {len(ids)} tokens and the model reads {length}, so {lost!r:.200} would be cut off. "
            "Shorten the instruction."
        )
    return [*ids[: length - 1], ids[-1]]


def tokenize(
    tokenizer: Tokenizer, prompts: Sequence[str], length: int, *, pad: bool = True, truncate: bool = False
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns the token ids and their mask, each [B, length].

    Without `pad`, they are only as long as the longest prompt.
    """
    rows = [_token_ids(tokenizer, prompt, length, truncate) for prompt in prompts]
    ids = np.full((len(rows), length if pad else max(map(len, rows))), PAD_ID, np.int64)
    mask = np.zeros_like(ids)
    for index, row in enumerate(rows):
        ids[index, : len(row)], mask[index, : len(row)] = row, 1
    return ids, mask
