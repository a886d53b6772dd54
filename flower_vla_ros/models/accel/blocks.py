"""Runs a network's repeated blocks as they are, or through faster substitutes.

The modules themselves never change. So the plain path stays available as a reference, and a tier that fails leaves
nothing to undo.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

Block = Callable[..., Tensor]
Substitutes = Mapping[nn.Module, Block]
NO_SUBSTITUTES: Substitutes = MappingProxyType({})
RECOMPILE_LIMIT = 256

_active: ContextVar[Substitutes] = ContextVar("substitutes", default=NO_SUBSTITUTES)
_log = logging.getLogger(__name__)


def run_block(block: nn.Module, *inputs: Any) -> Tensor:
    return _active.get().get(block, block)(*inputs)


@contextmanager
def substituted(substitutes: Substitutes) -> Iterator[None]:
    """Applies to this thread only. So does the limit that lets a block be compiled for each stage and batch size."""
    from torch._dynamo import config

    token = _active.set(substitutes)
    try:
        with config.patch(recompile_limit=RECOMPILE_LIMIT, accumulated_recompile_limit=4 * RECOMPILE_LIMIT):
            yield
    finally:
        _active.reset(token)


def compiled(blocks: Iterable[nn.Module]) -> Substitutes:
    """Blocks of one class and shape share their compiled code, which takes far less time than the whole model would."""
    _keep_cache_across_reboots()
    # By default the compiler drops a cast to bfloat16 and back, but Llama was trained with that rounding.
    options: dict[str, Any] = {"emulate_precision_casts": True}
    return {block: torch.compile(block, dynamic=False, fullgraph=True, options=options) for block in blocks}


def _keep_cache_across_reboots() -> None:
    """Moves the compiler's cache out of the temporary folder, unless the user has chosen a place for it."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # Importing the compiler has already written its default into the variable.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") not in (None, default_cache_dir()):
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "flower_vla_ros", "inductor").expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        _log.warning(
            f"Compiled code can't be kept in {folder} ({error.strerror}), so it will be compiled again after a reboot. "
            "Set TORCHINDUCTOR_CACHE_DIR to a folder that this user can write."
        )
    else:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
