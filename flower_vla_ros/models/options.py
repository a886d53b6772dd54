"""Checks the options that `load_policy` hands to a model family."""

from typing import Any

from flower_vla_ros.common.config_files import ModelT, validate
from flower_vla_ros.errors import FlowerError


def checked_options(model: type[ModelT], settings: dict[str, Any], family: str) -> ModelT:
    if unknown := settings.keys() - model.model_fields.keys():
        raise FlowerError(f"load_policy has no option {sorted(unknown)} for {family}, only {list(model.model_fields)}.")
    return validate(model, settings, "load_policy")
