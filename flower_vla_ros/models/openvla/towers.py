"""DINOv2 and SigLIP up to the last block but one, under the checkpoint's names."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from flower_vla_ros.models.accel.blocks import run_block
from flower_vla_ros.models.openvla.config import TOWER_HEADS, TowerConfig


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale_factor = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale_factor


class QuickGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(1.702 * x)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = rearrange(self.qkv(x), "b token (qkv h d) -> qkv b h token d", qkv=3, h=TOWER_HEADS)
        return self.proj(rearrange(F.scaled_dot_product_attention(*qkv.unbind(0)), "b h token d -> b token (h d)"))


def mlp(*widths: int, activation: type[nn.Module] = nn.GELU) -> nn.Sequential:
    """Linear layers named fc1, fc2 and so on, with the activation between them."""
    layers = OrderedDict[str, nn.Module]()
    for index in range(1, len(widths)):
        if index > 1:
            layers[f"act{index - 1}"] = activation()
        layers[f"fc{index}"] = nn.Linear(widths[index - 1], widths[index])
    return nn.Sequential(layers)


def layer_norm(config: TowerConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.width, eps=1e-6)


class TowerBlock(nn.Module):
    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        width, activation = config.width, nn.GELU if config.activation == "gelu" else QuickGelu
        self.norm1, self.attn = layer_norm(config), Attention(width)
        self.norm2, self.mlp = layer_norm(config), mlp(width, config.mlp_width, width, activation=activation)
        self.ls1, self.ls2 = (LayerScale(width) if config.layer_scale else nn.Identity() for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.ls1(self.attn(self.norm1(x)))
        return x + self.ls2(self.mlp(self.norm2(x)))


class Tower(nn.Module):
    def __init__(self, config: TowerConfig, patches: int) -> None:
        super().__init__()
        width = config.width
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, config.patch_size, config.patch_size)})
        self.pos_embed = nn.Parameter(torch.empty(1, patches, width))
        self.cls_token = nn.Parameter(torch.empty(1, 1, width)) if config.class_token else None
        self.reg_token = nn.Parameter(torch.empty(1, config.registers, width)) if config.registers else None
        self.blocks = nn.ModuleList(TowerBlock(config) for _ in range(config.depth - 1))

    def forward(self, pixels: Tensor) -> Tensor:
        """[B, 3, side, side] to [B, patches, width], with no final norm."""
        patches = rearrange(self.patch_embed["proj"](pixels), "b c y x -> b (y x) c") + self.pos_embed
        prefix = [token.expand(len(pixels), -1, -1) for token in (self.cls_token, self.reg_token) if token is not None]
        # Contiguous, so that the first block shares the others' compiled code.
        x = torch.cat([*prefix, patches], 1).contiguous()
        for block in self.blocks:
            x = run_block(block, x)
        return x[:, -patches.shape[1] :]
