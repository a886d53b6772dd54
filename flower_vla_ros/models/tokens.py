"""Tokenizers, as every model family reads and uses them."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from tokenizers import Encoding, Tokenizer, models, pre_tokenizers, trainers

from flower_vla_ros.errors import FlowerError

PLACEHOLDER = "{instruction}"


def open_tokenizer(path: Path) -> Tokenizer:
    """Without the padding and truncation that the file may have been saved with."""
    try:
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # The library raises nothing more specific.
        raise FlowerError(f"Cannot read the tokenizer {path}: {error}. Copy or download it again.") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def train_on_bytes(prompts: Iterable[str], special_tokens: Sequence[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=list(special_tokens), initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(prompts, trainer)
    return tokenizer


def encode(tokenizer: Tokenizer, prompt: str) -> Encoding:
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise FlowerError(f"The prompt {prompt!a} is not valid Unicode. Pass the instruction as UTF-8.") from None
    return tokenizer.encode(prompt)
