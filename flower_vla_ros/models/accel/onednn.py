"""Linear layers and convolutions whose weights are laid out once for the CPU's kernels, and not anew in every call.

That pays most where a layer sees few rows: with ten, rearranging a weight takes about as long as using it.
"""

import platform

import torch
from torch import Tensor, nn

from flower_vla_ros.models.devices import has_bfloat16


class PackedLinear(nn.Module):
    """For inference only. It uses the two oneDNN operators that torch's own compiler emits for frozen weights."""

    def __init__(self, linear: nn.Linear, rows: int) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), rows)
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


class PackedConv(nn.Module):
    """As `PackedLinear`, for a convolution whose input has its channels last in memory."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.geometry = (list(conv.padding), list(conv.stride), list(conv.dilation), conv.groups)
        self.packed = torch.ops.mkldnn._reorder_convolution_weight(conv.weight.detach(), *self.geometry)
        self.bias = conv.bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._convolution_pointwise(x, self.packed, self.bias, *self.geometry, "none", [], "")


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    on_x86 = device.type == "cpu" and platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
    return on_x86 and (dtype == torch.float32 or has_bfloat16(device))


def pack_weights(module: nn.Module, rows: int) -> None:
    """Replaces each such layer inside `module`, one at a time. `rows` is the usual number; any other works too."""
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, PackedLinear(child, rows))
        elif isinstance(child, nn.Conv2d):
            setattr(module, name, PackedConv(child))
        else:
            pack_weights(child, rows)
