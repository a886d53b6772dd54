"""Opens the files that FLOWER's authors write, and brings their tensors' names to one plain form."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.io.safe_unpickle import Inert, read_pickle
from flower_vla_ros.models.io.weights import LazyTensor, open_safetensors

ENCODER = "vlm.language_model.model.encoder."
TOKEN_TABLE = "vlm.language_model.model.shared.weight"
UNUSED = re.compile(r".*final_logits_bias|action_space_embedder\..*|vlm\.visual_temporal_embed\..*")

_PLAIN_NAMES = (
    (r"(?<![^.])(_orig_mod|module)\.", ""),
    (r"^agent\.", ""),
    (r"^vlm\.language_encoder\.", ENCODER),
    (r"^vlm\.language_shared\.", "vlm.language_model.model.shared."),
    (r"^(dit\.\d+\.mlp\.)c_", r"\1"),
)


@dataclass(frozen=True)
class Container:
    path: Path
    tensors: dict[str, LazyTensor]
    """By plain name, without those that never affect the output."""
    from_agent: bool = False
    """Whether the names began with `agent.`, as the pretraining code writes them."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """The constructor's arguments, which a Lightning checkpoint keeps."""


def renamed(name: str, rules: tuple[tuple[str, str], ...]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def _item(mapping: Any, *keys: str) -> Any:
    for key in keys:
        mapping = mapping.get(key) if isinstance(mapping, dict) else None
    return mapping


def _unwrapped(value: Any) -> Any:
    """The content of a pickled OmegaConf container or node."""
    if isinstance(value, Inert) and isinstance(value.state, dict):
        return value.state.get("_content", value.state.get("_val", value))
    return value


def _read_saved(path: Path, ema: bool) -> tuple[dict[str, LazyTensor], dict[str, Any]]:
    saved = read_pickle(path)
    state = _item(saved, "state_dict") or saved
    if not isinstance(state, dict) or not state or not all(isinstance(value, LazyTensor) for value in state.values()):
        raise FlowerError(f"{path} holds no state dict. Pass the weights of a FLOWER model.")
    averaged = _item(saved, "callbacks", "EMA", "ema_weights")
    if ema and averaged is not None:
        # The list has no names: it follows the state dict's order.
        shapes = [getattr(tensor, "shape", None) for tensor in averaged] if isinstance(averaged, list) else None
        if shapes != [tensor.shape for tensor in state.values()]:
            raise FlowerError(
                f"The EMA weights in {path} don't match its state dict. Pass ema=False to use the latter."
            )
        state = dict(zip(state, averaged, strict=True))
    arguments = _unwrapped(_item(saved, "hyper_parameters"))
    pairs = arguments.items() if isinstance(arguments, dict) else ()
    return {str(name): tensor for name, tensor in state.items()}, {key: _unwrapped(value) for key, value in pairs}


def read_tensors(path: Path, ema: bool = True) -> tuple[dict[str, LazyTensor], dict[str, Any]]:
    """The tensors under the file's own names, and any constructor arguments."""
    return (open_safetensors(path), {}) if path.suffix == ".safetensors" else _read_saved(path, ema)


def plain_tensors(stored: dict[str, LazyTensor], path: Path) -> dict[str, LazyTensor]:
    tensors: dict[str, LazyTensor] = {}
    for name, tensor in stored.items():
        plain = renamed(name, _PLAIN_NAMES)
        if tensors.setdefault(plain, tensor) is not tensor:
            raise FlowerError(f"{path} holds {plain} twice, once as {name}. Pass a file with one model in it.")
    # The token table has two names, and each way of saving keeps one or both.
    if twin := tensors.pop(f"{ENCODER}embed_tokens.weight", None):
        tensors.setdefault(TOKEN_TABLE, twin)
    return {name: tensor for name, tensor in tensors.items() if not UNUSED.fullmatch(name)}


def open_container(path: Path, ema: bool = True) -> Container:
    stored, arguments = read_tensors(path, ema)
    from_agent = any("agent" in name.split(".")[:3] for name in stored)
    return Container(path, plain_tensors(stored, path), from_agent, arguments)
