"""`flower-vla finetune`"""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from flower_vla_ros.common.config_files import validate
from flower_vla_ros.data.selection import Selection
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.training.settings import Data, Machine, TrainSettings

_OWN_ROBOT = re.compile(r"(?P<robot>.+?)(:(?P<space>\w+))?=(?P<path>.+)", re.DOTALL)
_USUAL, _ALL, _MACHINE = TrainSettings(size="tiny"), Selection(), Machine()


def _option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text)


Instruction = Annotated[str | None, _option("Instruction to use for every episode, instead of the recorded one.")]
Exclude = Annotated[list[str] | None, _option("Recording to leave out, or NAME:N for its episode N. May be repeated.")]
IncludePolicy = Annotated[bool, _option("Also use the parts in which a policy drove the robot.", "--include-policy")]
Namespace = Annotated[str | None, _option("Namespace of the robot's topics, if a bag holds several robots.")]
AsJson = Annotated[bool, _option("Print the report as JSON.", "--json")]


def _data(arguments: list[str], robot: str | None, action_space: str | None) -> list[Data]:
    data = []
    for argument in arguments:
        if not Path(argument).exists() and (own := _OWN_ROBOT.fullmatch(argument)):
            data.append(Data(robot=own["robot"], action_space=own["space"], paths=[own["path"]]))
        elif robot:
            data.append(Data(robot=robot, action_space=action_space, paths=[argument]))
        else:
            raise FlowerError(f"{argument} has no robot profile. Give --robot, or write ROBOT={argument}.")
    return data


def command(
    data: Annotated[
        list[str],
        typer.Argument(
            help="Rosbags, LeRobot data sets, or folders of them. Write ROBOT=PATH or ROBOT:SPACE=PATH to give "
            "one its own robot profile and action space."
        ),
    ],
    robot: Annotated[str | None, _option("Robot profile: the name of a shipped one, or a YAML file.")] = None,
    output: Annotated[Path, _option("Folder to write the new checkpoint to.")] = Path("runs/policy"),
    start: Annotated[
        str | None,
        _option("FLOWER or Florence-2 model to start from: a folder, a file or a Hugging Face id.", "--from"),
    ] = None,
    preset: Annotated[str | None, _option("Published checkpoint that --from is a copy of, such as pret.")] = None,
    size: Annotated[
        str | None, _option("Train a new model of this size from scratch: tiny, small, base or large.")
    ] = None,
    action_space: Annotated[
        str | None, _option("Action space to train. The default is the one that the recording has commands for.")
    ] = None,
    instruction: Instruction = None,
    exclude: Exclude = None,
    include_policy: IncludePolicy = False,
    trim_idle: Annotated[
        bool, _option("Leave out the idle time at the start and the end of each episode.")
    ] = _ALL.trim_idle,
    max_gap_s: Annotated[
        float, _option("Longest pause between commands, in seconds. A longer one splits the episode.")
    ] = _ALL.max_gap_s,
    namespace: Namespace = None,
    cameras: Annotated[
        list[str] | None,
        _option("Camera to use, by its role in the profile. May be repeated. The default is all cameras.", "--camera"),
    ] = None,
    image_size: Annotated[
        int | None, _option("Side of the model's square images, in pixels. The default is that of the initial model.")
    ] = None,
    frames: Annotated[
        int | None, _option("Number of frames from each camera, one action step apart. The default is 1.")
    ] = None,
    rate_hz: Annotated[float | None, _option("Number of action steps per second. The default is 10.")] = None,
    chunk_length: Annotated[
        int | None, _option("Number of action steps in each prediction. The default covers one second.")
    ] = None,
    state: Annotated[bool, _option("Give the policy the measured joint positions as an input.")] = _USUAL.state,
    relative_joints: Annotated[
        bool | None, _option("Learn joint targets as offsets from the measured positions.")
    ] = None,
    prompt: Annotated[str | None, _option("Template of the model's text input. It must contain {instruction}.")] = None,
    freeze: Annotated[
        list[str] | None, _option("Part of the model not to train: vlm, vision or embeddings. May be repeated.")
    ] = None,
    token_dropout: Annotated[
        float | None, _option("Dropout rate on the encoder's output. The default is that of the initial model.")
    ] = None,
    text_dropout: Annotated[
        float, _option("Fraction of the samples that are trained without their instruction.")
    ] = _USUAL.text_dropout,
    guidance: Annotated[
        float, _option("Classifier-free guidance on the text when the policy runs. 1 turns it off.")
    ] = _USUAL.guidance,
    time_sampler: Annotated[
        str, _option("Distribution of the flow times: uniform, ln or pi_zero.")
    ] = _USUAL.time_sampler,
    noise_draws: Annotated[
        int, _option("Number of noise samples to train on for each encoded observation.")
    ] = _USUAL.noise_draws,
    mask_loss: Annotated[
        float, _option("Weight of the extra loss on recorded masks of the target object.")
    ] = _USUAL.mask_loss,
    colour_jitter: Annotated[
        float, _option("Strength of the random changes to gamma, brightness, contrast and noise.")
    ] = _USUAL.colour_jitter,
    shift: Annotated[float, _option("Largest random shift of an image, as a fraction of its side.")] = _USUAL.shift,
    steps: Annotated[int, _option("Number of optimiser steps.")] = _USUAL.steps,
    batch_size: Annotated[
        int | None, _option("Batch size of each process. The default is 8, or 32 for a small model.")
    ] = None,
    accumulate: Annotated[
        int | None, _option("Number of batches in an optimiser step. The default is 4, or 1 for a small model.")
    ] = None,
    optimizer: Annotated[
        str | None, _option("Optimiser: adamw or muon. The default is adamw, or muon for a small model.")
    ] = None,
    learning_rate: Annotated[
        float | None,
        _option("Peak learning rate. The default depends on the model, and is 2e-5 for a published checkpoint."),
    ] = None,
    weight_decay: Annotated[float, _option("Weight decay. It applies to matrices only.")] = _USUAL.weight_decay,
    ema: Annotated[
        float, _option("Decay of the moving average of the weights, which is what is saved. 0 turns it off.")
    ] = _USUAL.ema,
    held_out: Annotated[
        float, _option("Fraction of the episodes that are kept out of training, for validation.")
    ] = _USUAL.held_out,
    seed: Annotated[int, _option("Seed of the validation split, the new weights and the batches.")] = _USUAL.seed,
    device: Annotated[str, _option("Device to train on: cpu, or auto to use a GPU if there is one.")] = _MACHINE.device,
    dtype: Annotated[str, _option("Precision: auto, float32, or bfloat16 for mixed precision.")] = "auto",
    gradient_checkpointing: Annotated[
        bool | None, _option("Save memory by recomputing activations. It is on by default, except for a small model.")
    ] = None,
    save_every: Annotated[
        int, _option("Number of steps between saves. An interrupted run resumes from the last one.")
    ] = _MACHINE.save_every,
    cache: Annotated[Path | None, _option("Folder in which to keep the prepared samples for later runs.")] = None,
    as_json: AsJson = False,
) -> None:
    """Train a FLOWER policy on recordings. To resume a run that was interrupted, repeat the command."""
    given = {name: value for name, value in locals().items() if value is not None}

    def section(model: Any) -> Any:
        return validate(model, {name: given[name] for name in model.model_fields if name in given}, "finetune")

    arguments = _data(data, robot, action_space), output, section(TrainSettings), section(Selection), section(Machine)

    from flower_vla_ros.training.finetuning import finetune

    if report := finetune(*arguments):
        print(json.dumps(report) if as_json else f"Wrote {report['output']}. Check it with `flower-vla replay`.")
