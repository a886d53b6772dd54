"""Describes the policy in one of the authors' checkpoints, which hold neither statistics nor a prompt."""

from pathlib import Path
from typing import Any

from pydantic import AliasChoices, ConfigDict, Field

from flower_vla_ros.common.config_files import StrictModel, read_json, validate
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.action_conventions import SPACE_BY_LENGTH
from flower_vla_ros.models.flower.checkpoint import PolicyVariant, check_space
from flower_vla_ros.models.flower.options import Options
from flower_vla_ros.models.flower.upstream import presets
from flower_vla_ros.models.flower.upstream.convert import Published
from flower_vla_ros.models.statistics import Percentiles, read_statistics
from flower_vla_ros.policy import Dimension, Flip

RAW = "none"
PERCENTILES = Path(__file__).with_name("percentiles.json")


class Training(StrictModel):
    """What is known of the data that a checkpoint was trained on. A statistics file has these keys."""

    model_config = ConfigDict(extra="ignore")

    action: Percentiles | None = None
    state: Percentiles | None = Field(None, validation_alias=AliasChoices("state", "proprio"))
    action_space: str | None = None
    prompt: str | None = None
    frequency: float | None = None
    rate_hz: float | None = None
    dimensions: tuple[Dimension, ...] | None = None
    camera_flip: Flip | None = None


def _read_statistics(stats: str) -> Training:
    if not (found := read_statistics(stats)):
        raise FlowerError(f"stats is {stats!r}, which is no file. {_choices()}")
    _, data, path = found
    training = validate(Training, data, path)
    if training.action is None:
        raise FlowerError(f"{path}: action is empty. Give its p01 and p99.")
    return training


def _choices() -> str:
    return f"Pass stats= one of {', '.join(presets.DATA_SETS)}; a JSON file; or '{RAW}' for normalised output."


def _pret_training(model: Published, options: Options) -> Training:
    if options.stats is None:
        raise FlowerError(f"{model.checkpoint.path} holds no action statistics, and needs them. {_choices()}")
    if options.stats == RAW:
        return Training()
    if known := presets.DATA_SETS.get(options.stats):
        fields = {**vars(known), "dimensions": known.actions, "action": read_json(PERCENTILES)[options.stats]}
        return Training.model_validate(fields)
    return _read_statistics(options.stats)


def _calvin_training(model: Published, options: Options) -> Training:
    if options.stats not in (None, RAW):
        raise FlowerError(f"stats is {options.stats!r}, but this checkpoint's outputs were never normalised. Omit it.")
    if options.action_space not in (None, "eef_delta"):
        raise FlowerError(
            f"This checkpoint was never trained for action_space={options.action_space!r}, only for eef_delta. "
            "Use that, or fine-tune it."
        )
    style = model.arguments.vlm_prompt_style
    if style not in presets.CALVIN_PROMPTS and options.prompt is None:
        raise FlowerError(f"vlm_prompt_style is {style!r}, not one of {list(presets.CALVIN_PROMPTS)}. Pass prompt=.")
    preset = None if options.stats == RAW else model.preset
    return Training(
        action_space="eef_delta",
        prompt=presets.CALVIN_PROMPTS.get(style),
        frequency=presets.CALVIN_FREQUENCY,
        rate_hz=preset.rate_hz if preset else None,
        dimensions=preset.actions if preset else None,
        camera_flip=preset.camera_flip if preset else None,
    )


def _settled(training: Training, options: Options) -> dict[str, Any]:
    """The action space, prompt and frequency. None of them is safe to guess."""
    if training.action_space and options.action_space not in (None, training.action_space):
        raise FlowerError(
            f"stats={options.stats!r} is for {training.action_space}, not action_space={options.action_space!r}. "
            "Choose statistics of that action space."
        )
    by_width = SPACE_BY_LENGTH.get(len(training.action.low)) if training.action else None
    known = {
        "action_space": training.action_space or by_width,
        "prompt": training.prompt,
        "frequency": training.frequency,
    }
    known |= options.given(*known)
    if missing := [f"{name}=" for name, value in known.items() if value is None]:
        raise FlowerError(
            f"stats={options.stats!r} lacks settings that the model needs. Also pass {', '.join(missing)}, or give "
            "the same keys in a statistics file."
        )
    return known


def _check_trained(model: Published, space: str) -> None:
    check_space(model.checkpoint.config, space)
    # An action space's own AdaLN weights start at zero, and stay there unless it is trained.
    own = model.checkpoint.weights.get(f"flow.adaln.{space}.weight")
    if own and not own.read().any():
        raise FlowerError(f"{model.checkpoint.path} was never trained for {space}. Choose another, or fine-tune it.")


def _state(model: Published, space: str, training: Training, options: Options) -> dict[str, Any]:
    width = model.checkpoint.config.state_widths.get(space, 0)
    if not width or options.use_state is False:
        return {}
    if training.state is None and options.stats != RAW:
        raise FlowerError(
            f"This checkpoint reads a state in {space}, and stats={options.stats!r} has no statistics of it. "
            "Pass a statistics file with a `proprio` entry, or use_state=False."
        )
    count = len(training.state.low) if training.state else width
    # ALOHA's state is its joints and grippers, in the order of its actions.
    alike = (training.dimensions or presets.unknown_actions(space))[:count]
    others = [Dimension(name=f"state{n}", column=n, quantity="unknown") for n in range(len(alike), count)]
    bounds = tuple(zip(training.state.low, training.state.high, strict=True)) if training.state else ()
    return {"state": (*alike, *others), "state_range": bounds}


def published_entry(model: Published, options: Options) -> PolicyVariant:
    describe = _pret_training if model.checkpoint.config.variant == "pret" else _calvin_training
    training = describe(model, options)
    settled = _settled(training, options)
    space, arguments = settled.pop("action_space"), model.arguments
    _check_trained(model, space)
    statistics = training.action.model_dump() if training.action else None
    count = len(statistics["low"]) if statistics else None
    if statistics and statistics["normalized"] is None:
        statistics["normalized"] = [column not in presets.gripper_columns(space) for column in range(count or 0)]
    state = _state(model, space, training, options)
    spec = {
        "action_space": space,
        "actions": training.dimensions or presets.unknown_actions(space)[:count],
        "cameras": ("primary", "wrist") if arguments.use_second_view else ("primary",),
        "image_size": model.image_size(options),
        "camera_flip": training.camera_flip,
        "rate_hz": training.rate_hz,
        "chunk_length": arguments.act_window_size,
        "play_steps": arguments.multistep,
    }
    # The state is normalised in every column, grippers included.
    state_statistics = training.state.model_dump(exclude={"normalized"}) if state and training.state else None
    fields = {"spec": spec | state, "action_statistics": statistics, "state_statistics": state_statistics}
    return validate(PolicyVariant, {**fields, **settled, "masks_unused_columns": False}, "load_policy")
