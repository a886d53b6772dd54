"""`flower-vla eval`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from flower_vla_ros.cli import options


@options.with_parameters(*options.MODEL_OPTIONS, "mode")
def command(
    task: Annotated[
        list[str] | None,
        Option(
            help="Task to run: bimanual-pick (the default), arm-pick, a LIBERO suite such as libero_10, or one of its "
            "tasks such as libero_10-3. May be repeated."
        ),
    ] = None,
    checkpoint: Annotated[
        str, Option(help="Policy to evaluate: a Hugging Face id, a folder, a file, ws://host:port, demo, or expert.")
    ] = "demo",
    episodes: Annotated[int, Option(min=1, max=100_000, help="Number of episodes for each task.")] = 50,
    seed: Annotated[int, Option(min=0, help="Seed of the scenes and of the sampler's noise.")] = 0,
    via: Annotated[
        str, Option(help="How the policy is connected: direct, or ros to go through the policy node in lockstep.")
    ] = "direct",
    delay_ms: Annotated[float, Option(help="Milliseconds of simulated time that each prediction takes.")] = 0,
    wrong_instruction: Annotated[
        bool, Option("--wrong-instruction", help="Tell the policy to pick another cube than the one that is scored.")
    ] = False,
    blank_cameras: Annotated[bool, Option("--blank-cameras", help="Show the policy black images.")] = False,
    workers: Annotated[
        int,
        Option(min=0, max=256, help="Number of processes. With 0, demo and expert use every core, and others one."),
    ] = 0,
    output: Annotated[
        Path | None, Option(help="Folder for the results and for videos of failures. An interrupted run resumes there.")
    ] = None,
    as_json: options.Json = False,
    **policy_options: Any,
) -> None:
    """Measure a policy's success rate in the simulator."""
    given = options.without_unset(locals() | policy_options) | {"checkpoint": checkpoint}

    from rich.console import Console
    from rich.progress import track

    from flower_vla_ros.common.config_files import validate
    from flower_vla_ros.evaluation.evaluate import evaluate
    from flower_vla_ros.evaluation.results import Results, summarise
    from flower_vla_ros.evaluation.rollout import EvalSettings
    from flower_vla_ros.evaluation.runners import expand_tasks

    chosen = {name: given[name] for name in EvalSettings.model_fields if name in given}
    conditions = validate(EvalSettings, chosen, "The options")
    tasks = expand_tasks(task or ["bimanual-pick"], episodes, conditions)
    results = Results(output, conditions) if output else None
    running = evaluate(tasks, episodes, conditions, results, workers)
    outcomes = list(track(running, "Evaluating", episodes * len(tasks), console=Console(stderr=True), transient=True))
    summary = summarise(conditions, outcomes)
    if results:
        results.save_summary(summary)
    entries = summary["tasks"] | summary["suites"]
    print(json.dumps(summary) if as_json else "\n".join(_describe(*entry) for entry in entries.items()))


def _describe(task: str, figures: dict[str, Any]) -> str:
    detail = figures.get("instruction") or figures.get("action_space", "together")
    text = (
        "{task} ({detail}): {successes} of {episodes} succeeded, {success_rate:.0%} "
        "(95% interval {interval_95[0]:.0%} to {interval_95[1]:.0%})"
    ).format(task=task, detail=detail, **figures)
    if figures["time_to_finish_s"] is not None:
        text += f", in {figures['time_to_finish_s']:.2f} s on average"
    if figures["seam_jerk_m_s3"] is not None:
        text += f"; jerk at chunk seams {figures['seam_jerk_m_s3']:.0f} m/s^3"
    return "\n  stopped: ".join([text, *figures.get("stop_reasons", ())])
