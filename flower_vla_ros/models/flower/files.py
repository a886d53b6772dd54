"""Recognises FLOWER checkpoints by their files, and finds their weights. Imports no torch."""

import re
from pathlib import Path

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.io.hub import Source

MANIFEST, WEIGHTS, TOKENIZER = "flower.json", "model.safetensors", "tokenizer.json"
EXPECTED = (
    f"{MANIFEST}, as `flower-vla finetune` writes it, or its authors' weights (.safetensors, .pt or .ckpt), whose flow "
    "transformer is named `dit`"
)
_PREFERENCE = (
    (WEIGHTS,),
    ("*_model_weights.pt",),
    ("*.safetensors", "*.pt", "*.pth", "*.ckpt", "pytorch_model.bin"),
    ("**/model.safetensors", "**/*_weights.pt", "**/*.ckpt"),
)
_FLOW_TENSOR = re.compile(r"(^|\.)dit\.")


def is_flower(source: Source) -> bool:
    return (source.folder / MANIFEST).is_file() or any(map(_may_be_flower, _weight_files(source)))


def find_weights(source: Source) -> Path:
    found = _weight_files(source)
    if not found:
        raise FlowerError(
            f"{source.repo or source.path} holds no weights (.safetensors, .pt or .ckpt). Pass a checkpoint's folder."
        )
    if len(found) > 1:
        names = ", ".join(str(path.relative_to(source.path)) for path in found[:10])
        raise FlowerError(f"{source.path} holds several files of weights: {names}. Pass the one to load.")
    return found[0]


def _weight_files(source: Source) -> list[Path]:
    """The files of the most preferred kind that the source has. No other kind is downloaded."""
    if source.path.is_file():
        return [source.path]
    return next(filter(None, (source.fetch(*patterns) for patterns in _PREFERENCE)), [])


def _may_be_flower(path: Path) -> bool:
    """A pickle or a damaged file gets the benefit of the doubt, so that the loader can say what is wrong with it."""
    if path.suffix != ".safetensors":
        return True
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            return any(map(_FLOW_TENSOR.search, file.keys()))
    except (SafetensorError, OSError):
        return True
