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


Instruction = Annotated[str | None, _option("For every episode, instead of the recorded one.")]
Exclude = Annotated[list[str] | None, _option("A recording's name, or NAME:N for its episode N. Repeatable.")]
IncludePolicy = Annotated[bool, _option("Also use what a policy drove.", "--include-policy")]
Namespace = Annotated[str | None, _option("Of the robot's topics, if a bag has several.")]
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
            help="Bags, LeRobot data sets, or folders of them. ROBOT[:SPACE]=PATH gives one its own profile."
        ),
    ],
    robot: Annotated[str | None, _option("A profile's name or file.")] = None,
    output: Annotated[Path, _option("The new checkpoint's folder.")] = Path("runs/policy"),
    start: Annotated[
        str | None, _option("A FLOWER checkpoint or Florence-2: folder, file or hub id.", "--from")
    ] = None,
    preset: Annotated[str | None, _option("Which published checkpoint --from is a copy of.")] = None,
    size: Annotated[str | None, _option("Start from scratch: tiny, small, base or large.")] = None,
    action_space: Annotated[str | None, _option("By default, the one that the recording commands.")] = None,
    instruction: Instruction = None,
    exclude: Exclude = None,
    include_policy: IncludePolicy = False,
    trim_idle: Annotated[bool, _option("Drop the ends at which nothing moves.")] = _ALL.trim_idle,
    max_gap_s: Annotated[float, _option("A longer pause in the commands splits an episode.")] = _ALL.max_gap_s,
    namespace: Namespace = None,
    cameras: Annotated[list[str] | None, _option("A role to use; by default all. Repeatable.", "--camera")] = None,
    image_size: Annotated[int | None, _option("Pixels a side; by default the start's.")] = None,
    frames: Annotated[int | None, _option("From each camera, one step apart; by default 1.")] = None,
    rate_hz: Annotated[float | None, _option("Action steps a second; by default 10.")] = None,
    chunk_length: Annotated[int | None, _option("Steps in a chunk; by default one second's.")] = None,
    state: Annotated[bool, _option("Give the policy the joint positions.")] = _USUAL.state,
    relative_joints: Annotated[bool | None, _option("Learn joint targets as offsets from the state.")] = None,
    prompt: Annotated[str | None, _option("A template with {instruction}.")] = None,
    freeze: Annotated[list[str] | None, _option("vlm, vision or embeddings. Repeatable.")] = None,
    token_dropout: Annotated[float | None, _option("On the encoder's output; by default the start's.")] = None,
    text_dropout: Annotated[float, _option("Share of samples without their text.")] = _USUAL.text_dropout,
    guidance: Annotated[float, _option("On the text, when the policy runs; 1 is none.")] = _USUAL.guidance,
    time_sampler: Annotated[str, _option("uniform, ln or pi_zero.")] = _USUAL.time_sampler,
    noise_draws: Annotated[int, _option("For each encoded observation.")] = _USUAL.noise_draws,
    mask_loss: Annotated[float, _option("Weight of the loss on recorded target masks.")] = _USUAL.mask_loss,
    colour_jitter: Annotated[float, _option("Of gamma, brightness, contrast and noise.")] = _USUAL.colour_jitter,
    shift: Annotated[float, _option("Move images by up to this share of their side.")] = _USUAL.shift,
    steps: Annotated[int, _option("Of the optimiser.")] = _USUAL.steps,
    batch_size: Annotated[int | None, _option("For each process; 8, or 32 for a small model.")] = None,
    accumulate: Annotated[int | None, _option("Batches in a step; 4, or 1 for a small model.")] = None,
    optimizer: Annotated[str | None, _option("adamw, or muon, the default for a small model.")] = None,
    learning_rate: Annotated[float | None, _option("The peak; 2e-5 for a published checkpoint.")] = None,
    weight_decay: Annotated[float, _option("On matrices only.")] = _USUAL.weight_decay,
    ema: Annotated[float, _option("Decay of the saved average of the weights; 0 is none.")] = _USUAL.ema,
    held_out: Annotated[float, _option("Share of the episodes that only measure the loss.")] = _USUAL.held_out,
    seed: Annotated[int, _option("Of the split, the fresh weights and the batches.")] = _USUAL.seed,
    device: Annotated[str, _option("auto or cpu.")] = _MACHINE.device,
    dtype: Annotated[str, _option("auto, float32, or bfloat16 for mixed precision.")] = "auto",
    gradient_checkpointing: Annotated[bool | None, _option("By default on, except for a small model.")] = None,
    save_every: Annotated[int, _option("Steps between saves, from which a run resumes.")] = _MACHINE.save_every,
    cache: Annotated[Path | None, _option("Keep the prepared samples in this folder, for later runs.")] = None,
    as_json: AsJson = False,
) -> None:
    """Train a policy on recordings. Repeat the command to resume a run that was stopped."""
    given = {name: value for name, value in locals().items() if value is not None}

    def section(model: Any) -> Any:
        return validate(model, {name: given[name] for name in model.model_fields if name in given}, "finetune")

    arguments = _data(data, robot, action_space), output, section(TrainSettings), section(Selection), section(Machine)

    from flower_vla_ros.training.finetuning import finetune

    if report := finetune(*arguments):
        print(json.dumps(report) if as_json else f"Wrote {report['output']}. Check it with `flower-vla replay`.")
