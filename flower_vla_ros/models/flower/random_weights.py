"""Checkpoints with generated weights, for benchmarks and tests. Their actions follow their inputs and mean nothing."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
import yaml
from safetensors.torch import save_file
from torch import Tensor

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.flower.config import PUBLISHED_HEADS, EncoderConfig, FlowerConfig, TowerConfig, Variant
from flower_vla_ros.models.flower.files import TOKENIZER, WEIGHTS
from flower_vla_ros.models.flower.layers import rope_tables
from flower_vla_ros.models.flower.text import byte_tokenizer
from flower_vla_ros.models.flower.upstream.convert import STATE_SPACE
from flower_vla_ros.models.flower.upstream.hydra_config import PUBLISHED_ARGUMENTS
from flower_vla_ros.models.flower.upstream.presets import CALVIN_PROMPTS, DATA_SETS
from flower_vla_ros.models.flower.upstream.tensor_names import published_shapes
from flower_vla_ros.models.io.weights import Shape

INSTRUCTION = "pick up the red cube and put it in the drawer"
_SMALL = {
    "tower": TowerConfig(widths=(32, 32, 32, 32), depths=(1, 1, 1, 1)),
    "encoder": EncoderConfig(width=64, heads=1, ffn_width=64, layers=1, vocabulary=512),
    "width": 64,
    "heads": 2,
    "layers": 2,
    "ffn_width": 64,
}


def _generated(name: str, shape: Shape, generator: torch.Generator) -> Tensor:
    """Scaled so that activations keep their size from layer to layer, and most actions stay inside the clamp."""
    values = torch.empty(shape).uniform_(-math.sqrt(3), math.sqrt(3), generator=generator)
    if name.endswith("bias"):
        return values.mul_(0.05)
    if len(shape) == 1:
        return values.mul_(0.1).add_(1)
    if "embed_tokens" in name or "model.shared" in name:
        return values
    gain = 0.2 if "action_decoders" in name else 0.4 if "adaln" in name.lower() else 0.7
    return values.mul_(gain / math.sqrt(math.prod(shape[1:])))


def generated_tensors(shapes: Mapping[str, Shape], config: FlowerConfig, seed: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    cos, sin = rope_tables(config.max_chunk_length, config.width // config.heads, config.rope_theta)
    tables = {"cos": cos, "sin": sin}
    return {
        name: tables[name[-3:]].clone() if name[-3:] in tables else _generated(name, shape, generator)
        for name, shape in shapes.items()
    }


def write_generated_checkpoint(
    folder: Path, variant: Variant = "calvin", *, small: bool = False, seed: int = 0
) -> Path:
    """A float32 checkpoint of the published size, with the authors' tensor names and config, that loads offline.

    It takes its variant's presets. A pret one also serves `bimanual_nav`, which the published one can't.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise FlowerError(f"{folder} is not empty. Choose a new folder for the generated checkpoint.")
    arguments = PUBLISHED_ARGUMENTS[variant].model_dump(exclude_none=True)
    config = FlowerConfig(rope_theta=arguments["rope_theta"])
    document: dict[str, object] = {"model": arguments}
    if variant == "pret":
        arguments["action_dim"] = PUBLISHED_HEADS[STATE_SPACE]
        config = config.model_copy(update={"layers": 12, "state_widths": {STATE_SPACE: PUBLISHED_HEADS[STATE_SPACE]}})
        document = {"trainer": {"agent": {"agent": arguments}}}
    config = config.model_copy(update=_SMALL if small else {})
    save_file(generated_tensors(published_shapes(config), config, seed), folder / WEIGHTS)
    (folder / "config.yaml").write_text(yaml.safe_dump(document), encoding="utf-8")
    texts = [CALVIN_PROMPTS["default"], *(data.prompt for data in DATA_SETS.values()), f" {INSTRUCTION}"]
    byte_tokenizer(texts).save(str(folder / TOKENIZER))
    return folder
