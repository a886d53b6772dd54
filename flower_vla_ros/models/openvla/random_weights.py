"""Checkpoints with generated weights, for benchmarks and tests. Their actions follow their inputs and mean nothing."""

import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import processors
from torch import Tensor

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.io.weights import Shape, skeleton
from flower_vla_ros.models.openvla import files
from flower_vla_ros.models.openvla.config import DINOV2, SIGLIP, LlamaConfig, OpenVlaConfig
from flower_vla_ros.models.openvla.network import OpenVlaNetwork
from flower_vla_ros.models.openvla.tensor_names import HEAD, published_shapes
from flower_vla_ros.models.openvla.text import PROMPTS, fill_prompt
from flower_vla_ros.models.tokens import train_on_bytes

INSTRUCTION = "put the spoon on the towel"
SHARD_PARAMETERS = 500_000_000
SMALL = OpenVlaConfig(
    towers=tuple(tower.model_copy(update={"width": 32, "mlp_width": 32, "depth": 2}) for tower in (DINOV2, SIGLIP)),
    llama=LlamaConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2
    ),
)
PROCESSOR = {
    "image_resize_strategy": "resize-naive",
    "input_sizes": [[3, 224, 224]] * 2,
    "interpolations": ["bicubic"] * 2,
    "means": [[0.485, 0.456, 0.406], [0.5] * 3],
    "stds": [[0.229, 0.224, 0.225], [0.5] * 3],
}
_REACH = {"bridge_orig": 0.02, "libero_spatial": 0.4}


def _generated(name: str, shape: Shape, config: OpenVlaConfig, generator: torch.Generator) -> Tensor:
    """Scaled so that activations keep their size from layer to layer, and only action tokens win."""
    values = torch.empty(shape).uniform_(-math.sqrt(3), math.sqrt(3), generator=generator)
    if len(shape) == 1:
        return values.mul_(0.1).add_(not name.endswith("bias"))
    if name == HEAD:
        values[config.action_ids.start : config.action_ids.stop] *= 8
    # Only sharp attention sees more than the image's mean, but over many layers it would blow up every rounding.
    gain = 3 if "self_attn" in name and config == SMALL else 1
    return values if "embed_tokens" in name else values.mul_(gain / math.sqrt(math.prod(shape[1:])))


def _write_shards(folder: Path, config: OpenVlaConfig, seed: int) -> dict[str, str]:
    """One shard is in memory at a time."""
    shapes, generator = published_shapes(skeleton(lambda: OpenVlaNetwork(config))), torch.Generator().manual_seed(seed)
    shards: dict[int, list[str]] = {}
    written = 0
    for name, shape in shapes.items():
        shards.setdefault(written // SHARD_PARAMETERS, []).append(name)
        written += math.prod(shape)
    places: dict[str, str] = {}
    for number, names in enumerate(shards.values(), 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: _generated(name, shapes[name], config, generator).bfloat16() for name in names}, folder / file)
        places |= dict.fromkeys(names, file)
    return places


def write_generated_checkpoint(folder: Path, *, small: bool = False, seed: int = 0) -> Path:
    """A bfloat16 checkpoint in the published layout, with invented statistics `bridge_orig` and `libero_spatial`."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise FlowerError(f"{folder} is not empty. Choose a new folder for the generated checkpoint.")
    config = SMALL if small else OpenVlaConfig()
    statistics = {
        name: {"action": {"q01": [-reach] * 6 + [0], "q99": [reach] * 6 + [1], "mask": [True] * 6 + [False]}}
        for name, reach in _REACH.items()
    }
    documents = {
        files.INDEX: {"weight_map": _write_shards(folder, config, seed)},
        files.CONFIG: {"model_type": "openvla", "text_config": config.llama.model_dump(), "norm_stats": statistics},
        files.PROCESSOR: PROCESSOR,
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document), encoding="utf-8")
    prompts = [fill_prompt(template, INSTRUCTION) for template in PROMPTS.values()]
    tokenizer = train_on_bytes(prompts, ("<unk>", "<s>", "</s>"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / files.TOKENIZER))
    return folder
