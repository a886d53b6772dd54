"""AdamW for fine-tuning, and Muon, with which a fresh network learns in far fewer steps."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

_FRESH_BOOST = 5
"""How much faster the fresh tensors of an otherwise trained network learn."""
_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NARROWEST_MUON_MATRIX = 32


def orthogonalised(matrices: Tensor) -> Tensor:
    """[N, rows, columns] with rows <= columns, each with its singular values moved to near 1."""
    a, b, c = _NEWTON_SCHULZ
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Muon, with its steps scaled to AdamW's size so that both take the same learning rate.

    torch's own works in bfloat16, one matrix at a time, which on most CPUs takes longer than the backward pass.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            alike = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    if "momentum" not in (state := self.state[weight]):
                        state["momentum"] = torch.zeros_like(weight)
                    update = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM).flatten(1)
                    alike[update.shape].append((weight, update))
            for (rows, columns), pairs in alike.items():
                updates = torch.stack([update for _, update in pairs])
                updates = orthogonalised(updates) if rows <= columns else orthogonalised(updates.mT).mT
                for (weight, _), update in zip(pairs, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.add_(update.reshape(weight.shape), alpha=-group["lr"] * 0.2 * max(rows, columns) ** 0.5)


def build_optimizers(
    model: nn.Module, kind: str, learning_rate: float, weight_decay: float, boosted: Collection[str]
) -> list[torch.optim.Optimizer]:
    """Muon takes the hidden matrices only. Each group keeps its highest learning rate as `peak_lr`."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    groups: dict[tuple[bool, float, float], list[Tensor]] = defaultdict(list)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            matrix = weight.ndim > 1 and id(weight) not in tables
            by_muon = kind == "muon" and matrix and min(weight.flatten(1).shape) >= _NARROWEST_MUON_MATRIX
            groups[by_muon, learning_rate * (_FRESH_BOOST if name in boosted else 1), weight_decay * matrix] += [weight]

    def of(muon: bool) -> list[dict[str, Any]]:
        return [
            {"params": weights, "lr": rate, "peak_lr": rate, "weight_decay": decay}
            for (by_muon, rate, decay), weights in groups.items()
            if by_muon == muon
        ]

    adamw = torch.optim.AdamW(of(False), betas=(0.9, 0.95), fused=True)
    return [adamw, Muon(of(True), {})] if kind == "muon" else [adamw]


def rate_share(step: int, steps: int) -> float:
    """The fraction of the peak learning rate at `step`, counted from 1.

    It rises briefly, stays level, and falls to zero over the last 70% of the steps.
    """
    return min(step / min(0.03 * steps, 500), 1, (steps + 1 - step) / (0.7 * steps))
