"""An evaluation's figures, and the folder from which an interrupted one resumes."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from flower_vla_ros.common.atomic_write import atomic
from flower_vla_ros.common.config_files import read_json, validate
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.evaluation.libero.protocols import suite_of
from flower_vla_ros.evaluation.rollout import EvalSettings, Outcome, Rollout
from flower_vla_ros.loading import is_remote
from flower_vla_ros.models.io.hub import locate
from flower_vla_ros.sim.video import write_video

FORMAT_VERSION = 1


def summarise(conditions: EvalSettings, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """The figures of all episodes together, under `tasks` of each task, and under `suites` of LIBERO's."""
    tasks: dict[str, list[Outcome]] = {}
    for outcome in sorted(outcomes, key=lambda outcome: (outcome.task, outcome.episode)):
        tasks.setdefault(outcome.task, []).append(outcome)
    by_task = {
        name: {
            "action_space": ran[0].action_space,
            **({"instruction": ran[0].instruction} if suite_of(name) else {}),
            **_figures(ran),
            "failed_episodes": [outcome.episode for outcome in ran if not outcome.success],
            "stop_reasons": sorted({outcome.stop_reason for outcome in ran if outcome.stop_reason}),
        }
        for name, ran in tasks.items()
    }
    suites = {
        suite: _figures([outcome for outcome in outcomes if suite_of(outcome.task) == suite])
        for suite in dict.fromkeys(filter(None, map(suite_of, tasks)))
    }
    summary = {"version": FORMAT_VERSION, **_figures(outcomes), "conditions": conditions.model_dump()}
    return summary | {"tasks": by_task, "suites": suites}


def _figures(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    from scipy.stats import binomtest

    times = [outcome.time_s for outcome in outcomes if outcome.success]
    jerks = [jerk for outcome in outcomes for jerk in outcome.seam_jerks_m_s3]
    interval = binomtest(len(times), len(outcomes)).proportion_ci(method="wilson")
    return {
        "success_rate": len(times) / len(outcomes),
        "interval_95": [round(float(bound), 4) for bound in interval],
        "successes": len(times),
        "episodes": len(outcomes),
        "time_to_finish_s": round(fmean(times), 3) if times else None,
        "seam_jerk_m_s3": round(fmean(jerks), 1) if jerks else None,
    }


class Results:
    """Holds the episodes of one set of conditions. Each file appears whole or not at all."""

    def __init__(self, folder: Path, conditions: EvalSettings) -> None:
        self._folder, self._settings_file = folder, folder / "settings.json"
        self._settings = {"version": FORMAT_VERSION, **conditions.model_dump(), "files": _fingerprint(conditions)}
        if self._settings_file.exists():
            found = read_json(self._settings_file)
            found = found if isinstance(found, dict) else {}
            for key in (key for key, value in self._settings.items() if found.get(key) != value):
                change = f"{key} {found.get(key)!r}, not {self._settings[key]!r}"
                raise FlowerError(
                    f"{folder} holds an evaluation with {'other checkpoint files' if key == 'files' else change}. "
                    "Repeat that run's options to resume it, or give another --output."
                )
        elif folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
            raise FlowerError(f"{folder} holds files that are not an evaluation's. Give a new or empty --output.")

    def finished(self, task: str, episode: int) -> Outcome | None:
        path = self._record(task, episode)
        return validate(Outcome, read_json(path), path) if path.exists() else None

    def save(self, trial: Rollout) -> None:
        # Claimed only now, so that a run with a mistaken option leaves the folder free.
        if not self._settings_file.exists():
            _write_json(self._settings_file, self._settings)
        record = self._record(trial.outcome.task, trial.outcome.episode)
        if not trial.outcome.success:
            write_video(self._folder / "failures" / f"{record.stem}.mp4", trial.film)
        _write_json(record, trial.outcome.model_dump())

    def save_summary(self, summary: dict[str, Any]) -> None:
        _write_json(self._folder / "results.json", summary)

    def _record(self, task: str, episode: int) -> Path:
        return self._folder / "episodes" / f"{task}-{episode:04}.json"


def _fingerprint(conditions: EvalSettings) -> str:
    """A fingerprint of the checkpoint's files. It changes if the checkpoint is trained further in the same folder."""
    if conditions.checkpoint == "expert" or is_remote(conditions.checkpoint):
        return ""
    source = locate(conditions.checkpoint)
    path = source.path
    if source.repo:
        return path.name  # The commit.
    files = [file for file in (sorted(path.iterdir()) if path.is_dir() else [path]) if file.is_file()]
    listing = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:16]


def _write_json(path: Path, value: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
