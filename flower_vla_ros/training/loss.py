"""The network with what only training needs: augmentation, freezing, and the loss on target masks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flower_vla_ros.models.flower.network import FlowerNetwork, sample_times
from flower_vla_ros.training.augmentation import jitter_colours, shift
from flower_vla_ros.training.dataset import Batch
from flower_vla_ros.training.settings import TrainSettings

_CELL_PARTS = 4
"""Each image token's cell is divided into this many parts along each side."""


class MaskHead(nn.Module):
    """Asks the encoder where in each frame the instruction's target is: in which part of which cell, or nowhere.

    It ties words to what is seen long before the flow loss alone would. It is not saved with the policy.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.parts = nn.Linear(width, _CELL_PARTS**2)
        self.nowhere = nn.Linear(width, 1)

    def forward(self, image_features: Tensor, masks: Tensor, has_mask: Tensor) -> Tensor:
        """The mean Kullback-Leibler divergence from the mask, over the frames that have one."""
        tokens = image_features.reshape(has_mask.numel(), -1, image_features.shape[-1])
        side = round((tokens.shape[1] - 1) ** 0.5)
        logits = torch.cat([self.nowhere(tokens[:, 0]), self.parts(tokens[:, 1:]).flatten(1)], 1)
        cover = F.adaptive_avg_pool2d(masks.flatten(0, 1)[:, None].float(), side * _CELL_PARTS)
        cover = F.pixel_unshuffle(cover, _CELL_PARTS).permute(0, 2, 3, 1).flatten(1)
        wanted = F.normalize(torch.cat([cover.sum(1, keepdim=True) == 0, cover], 1), p=1)
        losses = F.kl_div(logits.float().log_softmax(1), wanted, reduction="none").sum(1)
        return (losses * has_mask.flatten()).sum() / has_mask.sum().clamp(min=1)


class Objective(nn.Module):
    def __init__(self, network: FlowerNetwork, settings: TrainSettings) -> None:
        super().__init__()
        self.network, self.settings = network, settings
        self.mask_head = MaskHead(network.config.encoder.width) if settings.mask_loss else None
        vlm = network.vlm
        parts: dict[str, list[nn.Module]] = {
            "vlm": [vlm.vision_tower, vlm.projector, vlm.encoder],
            "vision": [vlm.vision_tower],
            "embeddings": [vlm.encoder.embed_tokens],
        }
        self._frozen = [module.requires_grad_(False) for part in settings.freeze for module in parts[part]]

    def train(self, mode: bool = True) -> "Objective":
        super().train(mode)
        for module in self._frozen:
            module.eval()
        return self

    def forward(self, batches: Sequence[Batch]) -> Tensor:
        """The flow loss and the mask loss."""
        total = sum(len(batch.spaces) for batch in batches)
        return torch.stack([self._losses(batch) * (len(batch.spaces) / total) for batch in batches]).sum(0)

    def _losses(self, batch: Batch) -> Tensor:
        settings, frames, masks = self.settings, batch.frames, batch.masks
        if self.training and settings.shift:
            frames, masks = shift(frames, masks, settings.shift)
        if self.training and settings.colour_jitter:
            with torch.autocast(frames.device.type, enabled=False):
                frames = jitter_colours(frames, settings.colour_jitter)
        encoded = self.network.vlm(frames, batch.input_ids, batch.text_mask)
        times = sample_times(settings.time_sampler, len(frames) * settings.noise_draws, frames.device)
        # Evenly spaced times come in order. Dealt out this way, each sample's draws lie far apart.
        times = times.view(settings.noise_draws, -1).T
        flow = self.network.loss(encoded, batch.conditions, batch.actions, times, valid_steps=batch.valid_steps)
        if self.mask_head is None:
            return torch.stack([flow, torch.zeros_like(flow)])
        return torch.stack([flow, self.mask_head(encoded.features[:, encoded.images], masks, batch.has_mask)])
