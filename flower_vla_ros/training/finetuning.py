"""One run of `flower-vla finetune`, from recordings to a checkpoint folder."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from rich.console import Console

from flower_vla_ros.data.cache import Table, TableBuilder
from flower_vla_ros.data.samples import check_excludes
from flower_vla_ros.data.selection import Selection
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.devices import choose_dtype, enough_memory, finds_gpu
from flower_vla_ros.models.flower.checkpoint import check_entry, save_checkpoint
from flower_vla_ros.training import report
from flower_vla_ros.training.dataset import MixedDataset, RobotDataset
from flower_vla_ros.training.init_model import build_network, open_start, widened
from flower_vla_ros.training.loss import Objective
from flower_vla_ros.training.policy_spec import lay_out
from flower_vla_ros.training.run_dir import Workspace
from flower_vla_ros.training.settings import Data, Machine, TrainSettings
from flower_vla_ros.training.trainer import Trainer

REPORT, PLOT = "training.json", "loss.png"


@enough_memory("lower --batch-size and raise --accumulate, or --freeze a part")
def finetune(
    data: Sequence[Data], output: Path, settings: TrainSettings, selection: Selection, machine: Machine
) -> dict[str, Any] | None:
    """Trains a policy, or resumes an unfinished run with the same `output`.

    Only the main process returns the report.
    """
    workspace = Workspace(output)
    accelerator = Accelerator(
        cpu=machine.device == "cpu" or not finds_gpu(int(os.environ.get("LOCAL_RANK", 0))),
        kwargs_handlers=[
            # A batch need not hold every action space.
            DistributedDataParallelKwargs(
                find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True
            ),
            # The other processes wait while the main one reads the recordings.
            InitProcessGroupKwargs(backend=None, timeout=timedelta(days=1)),
        ],
    )
    choose_dtype(machine.dtype, accelerator.device)
    with workspace.claimed() if accelerator.is_main_process else nullcontext():
        result = Run(accelerator, workspace, data, settings, selection, machine).train()
    accelerator.wait_for_everyone()
    accelerator.end_training()
    return result if accelerator.is_main_process else None


class Run:
    def __init__(
        self,
        accelerator: Accelerator,
        workspace: Workspace,
        data: Sequence[Data],
        settings: TrainSettings,
        selection: Selection,
        machine: Machine,
    ) -> None:
        self._accelerator, self._workspace, self._settings, self._machine = accelerator, workspace, settings, machine
        quiet = not accelerator.is_main_process
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=quiet)
        start = open_start(settings)
        layouts = lay_out(data, settings, selection, start)
        specs = [layout.entry.spec for layout in layouts.values()]
        for layout in layouts.values():
            check_entry(widened(start, specs, settings), layout.entry)

        builders = {
            name: TableBuilder(layout.paths, layout.mapping, selection, start.config.resize, settings.mask_loss > 0)
            for name, layout in layouts.items()
        }
        cache = (machine.cache or workspace.folder).expanduser()
        if accelerator.is_main_process:
            with report.progress_bar(self._console) as bar:
                for name, builder in builders.items():
                    task = bar.add_task(f"Reading {name}", total=len(layouts[name].paths))
                    builder.build(cache, partial(bar.advance, task))
        accelerator.wait_for_everyone()
        self._shares = {}
        for name, layout in layouts.items():
            table = Table(cache / builders[name].name, layout.entry.spec)
            self._shares[name] = RobotDataset(
                table, layout.entry, settings.held_out, settings.seed, start.entries.get(name)
            )
        self._data = {name: report.describe_share(share) for name, share in self._shares.items()}
        self._console.print("\n".join(line for item in self._data.items() for line in report.data_lines(*item)))
        _check_data(self._shares, settings, selection)

        start = start.with_words([prompt for share in self._shares.values() for prompt in share.prompts])
        self._config, self._tokenizer = widened(start, specs, settings), start.tokenizer
        corpus = MixedDataset(list(self._shares.values()), self._config, self._tokenizer, settings.seed)
        torch.manual_seed(settings.seed)
        network, self._fresh = build_network(self._config, start.weights)
        if start.weights and self._fresh:
            self._console.print(
                "\n  ".join(["These tensors are new or have grown, and their new parts start untrained:", *self._fresh])
            )
        self._trainer = Trainer(accelerator, Objective(network, settings), corpus, machine, self._fresh)
        self._identity = settings.model_dump(mode="json") | {"data": [builder.name for builder in builders.values()]}

    def train(self) -> dict[str, Any]:
        trainer, steps, every = self._trainer, self._settings.steps, self._machine.save_every
        if state := self._workspace.resume(self._identity):
            trainer.load_state_dict(state)
            self._console.print(f"Resuming at step {trainer.step}.")
        del state
        self._resumed_at = trainer.step
        self._accelerator.wait_for_everyone()
        main = self._accelerator.is_main_process
        with report.progress_bar(self._console) as bar:
            task = bar.add_task("Training", total=steps, completed=trainer.step)
            while trainer.step < steps:
                trainer.advance(min((trainer.step // every + 1) * every, steps))
                bar.update(task, completed=trainer.step, description=f"Loss {trainer.history[-1]['flow']:.4f}")
                if main and (trainer.step % every == 0 or trainer.step == steps):
                    self._save()
        return self._report()

    def _save(self) -> None:
        trainer = self._trainer
        trainer.measure_held_out()
        if trainer.step == self._settings.steps:
            self._workspace.finish(self._write)
        else:
            self._workspace.save(trainer.step, self._identity, trainer.state_dict(), self._write)
        losses = (f"{key.replace('_', '-')} loss {value:.4f}" for key, value in [*trainer.history[-1].items()][1:])
        self._console.print(f"Saved step {trainer.step}: {', '.join(losses)}")

    def _write(self, folder: Path) -> None:
        entries = {name: share.entry for name, share in self._shares.items()}
        save_checkpoint(folder, self._config, self._trainer.weights(), self._tokenizer, entries)
        (folder / REPORT).write_text(json.dumps(self._report() | {"history": self._trainer.history}), encoding="utf-8")
        report.plot_losses(self._trainer.history, folder / PLOT)

    def _report(self) -> dict[str, Any]:
        return {
            "format_version": report.FORMAT_VERSION,
            "output": str(self._workspace.output),
            "settings": self._settings.model_dump(mode="json") | asdict(self._trainer.recipe),
            "processes": self._accelerator.num_processes,
            "resumed_at": self._resumed_at,
            "data": self._data,
            "fresh_tensors": self._fresh if self._settings.start else "all",
            "losses": self._trainer.history[-1],
        }


def _check_data(shares: Mapping[str, RobotDataset], settings: TrainSettings, selection: Selection) -> None:
    check_excludes(selection, [share.table.tally for share in shares.values()])
    if settings.mask_loss and all(share.table.masks is None for share in shares.values()):
        raise FlowerError(
            "--mask-loss is set, but no frame has a target mask. Record X/target_mask beside a camera's X/image_raw, "
            "with the same stamps, or leave the option out."
        )
