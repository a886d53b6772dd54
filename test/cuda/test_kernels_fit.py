"""Triton and ptxas compile the kernels at full size for the stand-in's card. Each must fit it, and spill nothing."""

import re
import subprocess

import pytest
import torch
import triton
from support import null_gpu
from support.kernel_cases import flow_case, tower_case

from flower_vla_ros.models.flower.kernels import flow, tower

KERNELS = (
    flow.product_kernel,
    flow.attention_kernel,
    tower.conv_norm_kernel,
    tower.window_kernel,
    tower.channel_kernel,
)
FULL_FLOW = {"width": 1024, "heads": 16, "ffn_width": 2816}


def spilled_bytes(kernel, path):
    path.write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@torch.no_grad()
def test_every_kernel_fits(dtype, tmp_path):
    for changes in ({"keys": 178}, {"variant": "pret", "rms_norm": "variance", "keys": 101, "steps": 20, "batch": 2}):
        block, inputs = flow_case("cuda", dtype, **FULL_FLOW, **changes)
        flow.fused_flow_block(block, *inputs)
    for side, width in ((56, 256), (28, 512), (14, 1024), (7, 2048)):
        block, grid = tower_case((2, side, side), width=width, heads=width // 32)
        tower.FusedTowerBlock(block.to("cuda", dtype))(grid.to("cuda", dtype))
    assert not null_gpu.captures(null_gpu.events())
    limit = torch.cuda.get_device_properties(0).shared_memory_per_block_optin
    for function in KERNELS:
        compiled = function.device_caches[0][0].values()
        assert compiled
        for kernel in compiled:
            assert kernel.metadata.target.arch == null_gpu.CARD
            assert kernel.metadata.shared <= limit, kernel.src.constants
            assert spilled_bytes(kernel, tmp_path / "kernel.cubin") == 0, (kernel.name, kernel.src.constants)
    overlaps = ["griddepcontrol.wait" in one.asm["ptx"] for one in flow.product_kernel.device_caches[0][0].values()]
    assert set(overlaps) == {null_gpu.CARD >= 90}
