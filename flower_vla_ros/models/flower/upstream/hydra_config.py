"""Finds and reads the Hydra config that the authors' training runs leave beside their weights."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, PositiveInt

from flower_vla_ros.common.config_files import StrictModel, read_yaml, validate
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.flower.config import Variant

MAX_PARENTS = 4
MAX_REFERENCE_DEPTH = 16
_REFERENCE = re.compile(r"\$\{(?P<dots>\.*)(?P<key>\w[\w.]*)\}")
_PRET_SECTION = ("trainer", "agent", "agent")
_PRET_SIZE = ("datamodule", "datasets", "interleaved_dataset_cfg", "frame_transform_kwargs", "resize_size")
_CALVIN_TRANSFORMS = ("datamodule", "transforms", "val", "rgb_static")

Key = tuple[str, ...]


class Arguments(StrictModel):
    """The arguments of the authors' constructor that affect inference. None means that the config leaves one out."""

    model_config = ConfigDict(extra="ignore")

    dit_dim: PositiveInt | None = None
    n_heads: PositiveInt | None = None
    n_layers: PositiveInt | None = None
    action_type_adaln: bool | None = None
    use_cross_attn: bool | None = None
    use_rope: bool | None = None
    use_nope: bool | None = None

    action_dim: PositiveInt = 7
    act_window_size: PositiveInt = 10
    multistep: PositiveInt = 10
    num_sampling_steps: PositiveInt = 5
    rope_theta: float = 32.0
    use_second_view: bool = False
    use_proprio: bool = False
    use_adaln_cond: bool = False
    use_readout_token: bool = False
    vlm_prompt_style: str = "default"
    cfg_lambda: float = 1.0


PUBLISHED_ARGUMENTS: dict[Variant, Arguments] = {
    "pret": Arguments(
        action_dim=8, act_window_size=20, multistep=20, num_sampling_steps=4, rope_theta=1000, use_proprio=True
    ),
    "calvin": Arguments(num_sampling_steps=4, use_second_view=True),
}


@dataclass(frozen=True)
class RunConfig:
    source: Path
    arguments: Arguments
    variant: Variant | None
    image_size: int | None = None


class _Size(StrictModel):
    size: PositiveInt | tuple[PositiveInt] | tuple[PositiveInt, PositiveInt]


class _Document:
    """Resolves only the references that are asked for: others, such as `${now:...}`, mean nothing outside Hydra."""

    def __init__(self, root: Any, path: Path) -> None:
        self.root, self.path = root, path

    def get(self, *key: str, depth: int = 0) -> Any:
        node = self.root
        for index, part in enumerate(key):
            if isinstance(node, list):
                node = {str(position): item for position, item in enumerate(node)}
            node = node.get(part) if isinstance(node, dict) else None
            if isinstance(node, str) and "${" in node:
                target = self._target(node, key[: index + 1], depth)
                return self.get(*target, *key[index + 1 :], depth=depth + 1)
        return node

    def _target(self, text: str, place: Key, depth: int) -> Key:
        if (match := _REFERENCE.fullmatch(text)) and depth < MAX_REFERENCE_DEPTH:
            target = (*(place[: -len(match["dots"])] if match["dots"] else ()), *match["key"].split("."))
            if self.get(*target, depth=depth + 1) is not None:
                return target
        raise FlowerError(f"{self.path}: {'.'.join(place)} is {text}, which leads to no value. Write the value there.")

    def side(self, *key: str) -> int | None:
        value = self.get(*key)
        if isinstance(value, dict):  # One size for each camera.
            return self.side(*key, "primary" if "primary" in value else next(iter(value), ""))
        if value is None:
            return None
        if isinstance(value, list):
            value = [self.get(*key, str(index)) for index in range(len(value))]
        size = validate(_Size, {"size": value}, f"{self.path}, {'.'.join(key)}").size
        if isinstance(size, tuple) and size[0] != size[-1]:
            raise FlowerError(f"{self.path}: {'.'.join(key)} is {list(size)}. FLOWER takes square images only.")
        return size[0] if isinstance(size, tuple) else size

    def image_size(self) -> int | None:
        for index in map(str, range(len(self.get(*_CALVIN_TRANSFORMS) or ()))):
            if str(self.get(*_CALVIN_TRANSFORMS, index, "_target_")).endswith("Resize"):
                return self.side(*_CALVIN_TRANSFORMS, index, "size")
        return self.side(*_PRET_SIZE)


def find_config(weights: Path) -> Path | None:
    """`config.yaml` beside the weights, or the config of the training run that they lie in."""
    places = [weights.parent / "config.yaml"]
    if weights.parent.name.startswith("checkpoint"):
        places.append(weights.parent.parent / "config.yaml")
    places += [parent / ".hydra" / "config.yaml" for parent in weights.parents[:MAX_PARENTS]]
    return next((path for path in places if path.is_file()), None)


def read_run_config(path: Path) -> RunConfig:
    document = _Document(read_yaml(path), path)
    for section in (_PRET_SECTION, ("model",), ()):
        settings = document.get(*section)
        if isinstance(settings, dict) and settings.keys() & Arguments.model_fields.keys():
            break
    else:
        raise FlowerError(
            f"{path} has no FLOWER settings under trainer.agent.agent, under model or at its top level. "
            "Put the training run's config there, or remove it and pass preset=."
        )
    values = {name: value for name in Arguments.model_fields if (value := document.get(*section, name)) is not None}
    target = str(settings.get("_target_"))
    variant: Variant | None = None
    if target.startswith("flower.") or target.endswith("FLOWERVLA"):
        variant = "calvin"
    elif target.startswith("flower_vla.") or section == _PRET_SECTION or "target_modality" in settings:
        variant = "pret"
    return RunConfig(path, validate(Arguments, values, path), variant, document.image_size())
