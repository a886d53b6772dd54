"""The training loop. The seed decides each step's samples and noise, so a resumed run repeats an unbroken one."""

import math
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.devices import choose_dtype
from flower_vla_ros.models.io.weights import SMALL_MODEL_PARAMETERS
from flower_vla_ros.training.dataset import Indices, MixedDataset
from flower_vla_ros.training.loss import Objective
from flower_vla_ros.training.optimizers import build_optimizers, rate_share
from flower_vla_ros.training.settings import Machine, TrainSettings

STRIDE = 10
"""Steps between reading the loss and averaging the weights, both of which wait for the GPU."""
_HELD_OUT_SAMPLES = 512


@dataclass(frozen=True)
class Recipe:
    """The choices that depend on the model. A large one's are meant to fit a 24 GB GPU."""

    batch_size: int
    accumulate: int
    optimizer: str
    learning_rate: float
    gradient_checkpointing: bool

    @classmethod
    def choose(cls, settings: TrainSettings, machine: Machine, parameters: int) -> "Recipe":
        small = parameters < SMALL_MODEL_PARAMETERS
        from_scratch, from_trained = (3e-3, 5e-4) if small else (1e-4, 2e-5)
        return cls(
            settings.batch_size or (32 if small else 8),
            settings.accumulate or (1 if small else 4),
            settings.optimizer or ("muon" if small else "adamw"),
            settings.learning_rate or (from_trained if settings.start else from_scratch),
            not small if machine.gradient_checkpointing is None else machine.gradient_checkpointing,
        )


class Trainer:
    def __init__(
        self,
        accelerator: Accelerator,
        objective: Objective,
        corpus: MixedDataset,
        machine: Machine,
        fresh: Collection[str],
    ) -> None:
        self._accelerator, self._objective, self._corpus = accelerator, objective, corpus
        self._settings = settings = objective.settings
        network = objective.network
        self.recipe = recipe = Recipe.choose(settings, machine, sum(weight.numel() for weight in network.parameters()))
        self._dtype = choose_dtype(machine.dtype, accelerator.device)
        network.set_gradient_checkpointing(recipe.gradient_checkpointing)
        self._model = accelerator.prepare(objective)
        boosted = {f"network.{name}" for name in fresh} | {
            name for name in objective.state_dict() if "mask_head" in name
        }
        self._optimizers = build_optimizers(
            objective, recipe.optimizer, recipe.learning_rate, settings.weight_decay, boosted if settings.start else ()
        )
        self._trained = {name: weight for name, weight in objective.named_parameters() if weight.requires_grad}
        # On the host, where it leaves the GPU's memory to the optimiser.
        self._average: dict[str, Tensor] = {}
        if settings.ema and accelerator.is_main_process:
            self._average = {name: weight.detach().to("cpu", copy=True) for name, weight in self._trained.items()}
        self.step = self._position = 0
        self.history: list[dict[str, float]] = []

    def advance(self, until: int) -> None:
        """Trains to the next multiple of `STRIDE`, or `until` if that is sooner, and adds a line to `history`."""
        first, last = self.step, min(until, (self.step // STRIDE + 1) * STRIDE)
        self._model.train()
        # On a CPU, fused attention's backward pass in bfloat16 takes a third of a step.
        slow_when_fused = self._accelerator.device.type == "cpu" and self._dtype == torch.bfloat16
        with sdpa_kernel(SDPBackend.MATH) if slow_when_fused else nullcontext():
            losses = torch.stack([self._take_step() for _ in range(first, last)]).mean(0)
        flow, mask = self._accelerator.reduce(losses, "mean").tolist()
        if not (math.isfinite(flow + mask) and all(weight.isfinite().all() for weight in self._trained.values())):
            raise FlowerError(
                f"The loss or a weight stopped being finite by step {last}. Lower --learning-rate from "
                f"{self.recipe.learning_rate:g}, or try --dtype float32."
            )
        self.history.append({"step": last, "flow": flow} | ({"mask": mask} if self._settings.mask_loss else {}))
        if last % STRIDE == 0 or last == self._settings.steps:
            # A young average forgets quickly, or it would keep the untrained weights.
            decay = min(self._settings.ema, last / (last + 20)) ** STRIDE
            for name, average in self._average.items():
                average.lerp_(self._trained[name].detach().cpu(), 1 - decay)

    @torch.no_grad()
    def measure_held_out(self) -> None:
        """Measures the held-out loss, and adds it to the last entry of `history`.

        It uses the same samples and noise each time.
        """
        rows, size = self._corpus.held_out[:_HELD_OUT_SAMPLES], self.recipe.batch_size
        if len(rows):
            torch.manual_seed(self._settings.seed)
            parts = [rows[start : start + size] for start in range(0, len(rows), size)]
            total = sum(self._losses(self._objective.eval(), part)[0].item() * len(part) for part in parts)
            self.history[-1]["held_out"] = total / len(rows)

    def weights(self) -> dict[str, Tensor]:
        """The weights to save as the policy: the moving average, if there is one."""
        return {
            name: self._average.get(f"network.{name}", now)
            for name, now in self._objective.network.state_dict().items()
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "progress": (self.step, self._position, self.history),
            "trained": self._trained,
            "average": self._average,
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self._position, self.history = state["progress"]
        for key, tensors in (("trained", self._trained), ("average", self._average)):
            for name, tensor in tensors.items():
                tensor.copy_(state[key][name])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def _losses(self, model: torch.nn.Module, rows: Indices) -> Tensor:
        device = self._accelerator.device
        with torch.autocast(device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            return model(self._corpus.batches(rows, device))

    def _take_step(self) -> Tensor:
        accelerator, settings, recipe = self._accelerator, self._settings, self.recipe
        self.step += 1
        seeds = np.random.SeedSequence([settings.seed, self.step, accelerator.process_index])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        parts = []
        for part in range(1, recipe.accumulate + 1):
            rows = self._corpus.draw(self._position + accelerator.process_index * recipe.batch_size, recipe.batch_size)
            self._position += accelerator.num_processes * recipe.batch_size
            with accelerator.no_sync(self._model) if part < recipe.accumulate else nullcontext():
                losses = self._losses(self._model, rows)
                accelerator.backward((losses[0] + settings.mask_loss * losses[1]) / recipe.accumulate)
            parts.append(losses.detach())
        accelerator.clip_grad_norm_(self._trained.values(), 1.0)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * rate_share(self.step, settings.steps)
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(parts).mean(0)
