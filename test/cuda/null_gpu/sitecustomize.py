"""The stand-in's Python half. Each process under launcher.py applies these patches as it imports their modules."""

import ctypes
import os
import sys
import warnings
from dataclasses import replace
from importlib.machinery import PathFinder

_libraries = []


def replace_cudnn(_):
    """cuDNN needs a real card even to plan, so its operators only make their outputs. Each counts as one launch."""
    import torch
    from torch.utils._pytree import tree_map_only

    library, note = torch.library.Library("aten", "IMPL"), ctypes.CDLL(None).null_gpu_cudnn
    _libraries.append(library)

    def moved(tree, device):
        return tree_map_only(
            torch.Tensor, lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device), tree
        )

    def convolution(x, weight, padding, stride, dilation, groups, *_):
        last = any(torch._prims_common.suggest_memory_format(t) == torch.channels_last for t in (x, weight))
        note(b"convolution, channels last" if last else b"convolution, channels first")
        shape = torch.conv2d(*moved((x, weight), "meta"), None, stride, padding, dilation, groups).shape
        form = torch.channels_last if last else torch.contiguous_format
        for tensor in (x, weight):
            tensor.contiguous(memory_format=form)  # cuDNN's operator would make these copies.
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=form)

    def convolution_backward(gradient, x, weight, *rest):
        note(b"convolution_backward")
        made = torch.empty_like(x), torch.empty_like(weight), weight.new_empty(len(weight))
        return tuple(tensor if wanted else None for tensor, wanted in zip(made, rest[-1], strict=True))

    def by_meta(name):
        def run(*args, **kwargs):
            note(name.encode())
            return moved(getattr(torch.ops.aten, name)(*moved(args, "meta"), **kwargs), "cuda")

        return run

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That an operator is overridden.
        library.impl("cudnn_convolution", convolution, "CUDA")
        library.impl("convolution_backward", convolution_backward, "CUDA")
        for name in ("_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward"):
            library.impl(name, by_meta(name), "CUDA")


def shorten_autotuning(module):
    """Every candidate is still compiled and launched, but once."""

    def once(launch, *_, **__):
        launch()
        return 1.0

    module.benchmarker.benchmark_gpu = once


def expect_zeros(module):
    """The self-test makes all its runs, but no input can alter an output."""
    if os.environ.get("NULL_GPU_FAULT"):
        return  # The model will run on the CPU, with real values.
    check = module.SelfTest.check
    module.SelfTest.check = lambda test: check(
        replace(test, variations=[replace(variation, alters=False) for variation in test.variations])
    )


def take_zero_for_an_action(module):
    chunk = module.OpenVlaPolicy._chunk
    module.OpenVlaPolicy._chunk = lambda policy, tokens: chunk(policy, tokens + policy.action_tokens.ids[0])


PATCHES = {
    "flower_vla_ros.models.devices": replace_cudnn,
    "torch._inductor.runtime.benchmarking": shorten_autotuning,
    "flower_vla_ros.models.accel.tiers": expect_zeros,
    "flower_vla_ros.models.openvla.policy": take_zero_for_an_action,
}


class PatchingFinder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name not in PATCHES or not (spec := super().find_spec(name, path, target)):
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            PATCHES[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec

    @classmethod
    def find_distributions(cls, *_, **__):
        return ()  # The usual finder lists them.


sys.meta_path.insert(0, PatchingFinder)
