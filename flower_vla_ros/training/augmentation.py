"""Random changes to a batch's images, on its device. Each image gets its own."""

import torch
from torch import Tensor

_NOISE_LEVELS = 20
"""The largest amplitude of the noise at a strength of 1, in grey levels."""


def _spread(images: Tensor, amount: float, *shape: int) -> Tensor:
    return torch.empty(len(images), *shape, device=images.device).uniform_(-amount, amount)


def jitter_colours(frames: Tensor, strength: float) -> Tensor:
    """uint8 [..., S, S, 3] to grey levels with other gamma, brightness, contrast, saturation, tint and noise.

    Hues stay, since an instruction may name a colour.
    """
    pixels = frames.flatten(0, -4).flatten(1, 2).float().div_(255)
    gamma = _spread(pixels, 1.5 * strength, 1, 1).exp()
    pixels = pixels.add_(1e-3).log_().mul_(gamma).exp_()
    saturation, contrast, brightness = 1 + _spread(pixels, strength, 3, 1, 1).transpose(0, 1)
    gains = brightness * (1 + _spread(pixels, strength / 4, 1, 3))
    mixing = (saturation * torch.eye(3, device=frames.device) + (1 - saturation) / 3) * contrast * gains
    offset = pixels.mean((1, 2), keepdim=True) * (1 - contrast) * gains
    pixels = torch.baddbmm(255 * offset, pixels, 255 * mixing)
    # One field of noise serves the whole batch: drawing one for each image costs as much as all of the above.
    pixels.addcmul_(torch.randn_like(pixels[0]), _spread(pixels, _NOISE_LEVELS * strength, 1, 1))
    return pixels.clamp_(0, 255).view(frames.shape)


def shift(frames: Tensor, masks: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Moves [B, N, S, S, 3] and its masks by up to `share` of the side, in whole pixels, repeating the edge."""
    side, device = frames.shape[2], frames.device
    reach, images = round(share * side), frames.flatten(0, 1)
    offsets = torch.randint(-reach, reach + 1, (2, len(images), 1), device=device)
    rows, columns = (torch.arange(side, device=device) + offsets).clamp(0, side - 1)
    places = (torch.arange(len(images), device=device)[:, None, None], rows[:, :, None], columns[:, None])
    return images[places].view(frames.shape), masks.flatten(0, 1)[places].view(masks.shape) if masks.numel() else masks
