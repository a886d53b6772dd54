"""Recognises OpenVLA's folders, refuses those that only look like one, and finds the weights. Imports no torch."""

from pathlib import Path
from typing import Any

from flower_vla_ros.common.config_files import read_json
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.io.hub import Source

CONFIG, PROCESSOR, TOKENIZER = "config.json", "preprocessor_config.json", "tokenizer.json"
STATISTICS, ADAPTER = "dataset_statistics.json", "adapter_config.json"
WEIGHTS, INDEX, SHARDS = "model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"
EXPECTED = f'{CONFIG} with "model_type": "openvla", beside {PROCESSOR}, {TOKENIZER} and .safetensors weights'
_OFT_ADAPTER = "lora_adapter"
_OFT_FILES = (f"{_OFT_ADAPTER}/{ADAPTER}", "proprio_projector--*.pt", "action_head--*.pt", "vision_backbone--*.pt")


def _mapping(path: Path) -> dict[str, Any]:
    document = read_json(path) if path.is_file() else None
    return document if isinstance(document, dict) else {}


def is_openvla(source: Source) -> bool:
    """Whether this is an OpenVLA folder, or one of the related kinds that `check_kind` refuses with a reason."""
    try:
        config = _mapping(source.folder / CONFIG)
    except FlowerError:
        # FLOWER never reads this file, and people add an empty one so that the hub counts downloads.
        return (source.folder / PROCESSOR).is_file()
    named = config.get("model_type") == "openvla" or config.get("architectures") == ["OpenVLAForActionPrediction"]
    return named or "vla" in config or (source.folder / ADAPTER).is_file()


def _refuse_relatives(source: Source) -> None:
    # One pattern at a time and the smallest first, since each is downloaded.
    marks = (path.name for pattern in _OFT_FILES for path in source.fetch(pattern))
    if mark := _OFT_ADAPTER if (source.folder / _OFT_ADAPTER).is_dir() else next(marks, None):
        raise FlowerError(
            f"{source.repo or source.folder} is an OpenVLA-OFT checkpoint: it has {mark}. That is another policy with "
            "the same tensor names, and would move the robot wrongly here. Use a plain OpenVLA checkpoint."
        )
    if "vla" in _mapping(source.folder / CONFIG):
        raise FlowerError(
            f"{source.repo or source.folder} is in Prismatic's training format. Convert it to Hugging Face's with "
            "OpenVLA's convert_openvla_weights_to_hf.py, and pass the result."
        )


def _shards(source: Source) -> list[Path]:
    if not source.fetch(INDEX):
        return source.fetch(SHARDS)
    places = _mapping(source.folder / INDEX).get("weight_map")
    names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not names or any(Path(name).name != name or not name.endswith(".safetensors") for name in names):
        raise FlowerError(f"{source.folder / INDEX} needs a weight_map of .safetensors files beside it. Copy it again.")
    if missing := sorted(set(names) - {path.name for path in source.fetch(*names)}):
        raise FlowerError(f"{source.folder} lacks the shards {missing}. Copy or download them.")
    return [source.folder / name for name in names]


def check_kind(source: Source) -> None:
    """Refuses related kinds of checkpoint that would not run correctly, before anything large is downloaded."""
    _refuse_relatives(source)
    if (source.folder / ADAPTER).is_file() and not any(map(source.fetch, (INDEX, WEIGHTS, SHARDS))):
        raise FlowerError(
            f"{source.repo or source.folder} is an unmerged LoRA adapter: it has {ADAPTER} and no full weights. "
            "Merge it into its base model, with PEFT's merge_and_unload, and pass the result."
        )


def weight_files(source: Source) -> list[Path]:
    """Finds the files of weights. A path to one of the folder's shards or JSON files stands for the whole folder."""
    path = source.path
    if path.is_file() and path.suffix != ".json" and not path.match(SHARDS):
        return [path]
    if files := source.fetch(WEIGHTS) or _shards(source):
        return files
    raise FlowerError(f"{source.repo or source.folder} has neither {WEIGHTS} nor {INDEX}. Copy the weights there.")
