"""Chooses how a network runs. Each tier must build, capture and pass the self-test, or the next one is tried."""

import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from enum import Enum
from functools import partial
from importlib.util import find_spec

import torch
from pydantic import model_validator
from torch import nn

from flower_vla_ros.common.config_files import StrictModel
from flower_vla_ros.errors import DeviceError, FlowerError
from flower_vla_ros.models.accel.blocks import NO_SUBSTITUTES, Substitutes, compiled
from flower_vla_ros.models.accel.cuda_graphs import EagerRunner, GraphRunner, NewRunner
from flower_vla_ros.models.accel.self_test import SelfTest
from flower_vla_ros.models.devices import BATCH_ADVICE, describe, enough_memory

KERNELS_PASSED_ON: frozenset[tuple[int, int]] = frozenset()
"""The compute capabilities on which `make test-gpu` has passed. Only there are the fused kernels tried unasked."""

_log = logging.getLogger(__name__)


class Tier(Enum):
    """From the fastest to the plainest."""

    KERNELS = "fused kernels"
    COMPILED = "compiled blocks"
    GRAPH = "plain graph"
    EAGER = "eager"


_OPTION_FOR = {Tier.KERNELS: "kernels", Tier.COMPILED: "compile"}


class TierOptions(StrictModel):
    """The options of `load_policy` that choose the tier. None leaves the choice to the machine."""

    fast: bool = True
    compile: bool | None = None
    kernels: bool | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "TierOptions":
        if not self.fast and self.asked_for:
            raise ValueError(f"fast is false, so {_OPTION_FOR[self.asked_for]} can't be true. Omit one of them.")
        return self

    @property
    def asked_for(self) -> Tier | None:
        return Tier.KERNELS if self.kernels else Tier.COMPILED if self.compile else None


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def triton_obstacle(device: torch.device) -> str | None:
    """Why Triton can't be used. A CPU never compiles, so that it needs no C++ compiler."""
    if device.type != "cuda":
        return f"the device is {device}"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return "this GPU's compute capability is {}.{}".format(*capability)
    return None if find_spec("triton") else "Triton is not installed"


def check_options(options: TierOptions, device: torch.device) -> None:
    """Refuses a tier that this device can't have, before any weights are read."""
    if not options.asked_for:
        return
    if obstacle := triton_obstacle(device):
        option = _OPTION_FOR[options.asked_for]
        raise FlowerError(f"{option}=True needs Triton and an Ampere or later GPU, but {obstacle}. Omit it.")
    if options.compile and _compiler_disabled():
        raise FlowerError("compile is true, but the environment has TORCHDYNAMO_DISABLE=1. Remove one of them.")


def log_choice(family: str, device: torch.device, dtype: torch.dtype, tier: Tier) -> None:
    _log.info(f"{family} runs on {describe(device)} in {str(dtype).removeprefix('torch.')}. Its tier is: {tier.value}.")


def _compiler_disabled() -> bool:
    return os.environ.get("TORCHDYNAMO_DISABLE") == "1"


def _cause(error: BaseException) -> str:
    """The first failure of a chain: a capture that went wrong also fails to end, and the compiler wraps its errors."""
    if isinstance(error, FlowerError):
        return str(error)
    context = None if error.__suppress_context__ else error.__context__
    if earlier := getattr(error, "inner_exception", None) or error.__cause__ or context:
        return _cause(earlier)
    text = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {text:.500}".rstrip(".") + "."


class FastPath(ABC):
    """A network on the fastest tier that works. A model family supplies the blocks and the self-test."""

    family: str
    has_kernels = False

    def __init__(self, device: torch.device, dtype: torch.dtype, options: TierOptions, *, large: bool) -> None:
        """Only a `large` network repays compiling, unless the options say otherwise."""
        self.device, self.dtype, self._asked_for = device, dtype, options.asked_for
        worthwhile = large and not triton_obstacle(device)
        self._compiles = (worthwhile if options.compile is None else options.compile) and not _compiler_disabled()
        proven = worthwhile and torch.cuda.get_device_capability(device) in KERNELS_PASSED_ON
        usable = {
            Tier.KERNELS: self.has_kernels and options.kernels is None and self._compiles and proven,
            Tier.COMPILED: self._compiles,
            Tier.GRAPH: can_capture(device),
            Tier.EAGER: True,
        }
        self._tiers = [self._asked_for] if self._asked_for else [tier for tier in Tier if usable[tier]]
        self._checked: set[Hashable] = set()
        self.lock = threading.RLock()
        """Held from `check_once` to the end of the call that it vouches for."""

    @property
    def tier(self) -> Tier:
        return self._tiers[0]

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """Those worth compiling."""

    def fused_blocks(self, fallbacks: Substitutes) -> Substitutes:
        """The blocks that kernels replace. Shapes that the kernels don't cover go to the `fallbacks`."""
        return NO_SUBSTITUTES

    @abstractmethod
    def run_with(self, new_runner: NewRunner) -> None:
        """Drops the present runner, and with it any graphs."""

    def start(self, shape: Hashable, test: SelfTest) -> None:
        """Settles on the first tier that passes `test`, whose inputs have this `shape`."""
        self._settle(shape, test, loading=True)
        if self.tier is Tier.KERNELS and not self._asked_for:
            with_kernels_s = test.seconds()
            del self._tiers[0]
            self._settle(shape, test, loading=True)
            if with_kernels_s < test.seconds():
                self._tiers.insert(0, Tier.KERNELS)
                self._settle(shape, test, loading=True)
        log_choice(self.family, self.device, self.dtype, self.tier)

    def check_once(self, shape: Hashable, new_test: Callable[[], SelfTest]) -> None:
        """Each shape of input has its own graph and compiled code, so each is tested before its first use."""
        before = self.tier
        if shape in self._checked or (before is Tier.EAGER and self._checked):
            return
        with enough_memory(BATCH_ADVICE):
            self._settle(shape, new_test(), loading=False)
        if self.tier is not before:
            log_choice(self.family, self.device, self.dtype, self.tier)

    def _settle(self, shape: Hashable, test: SelfTest, *, loading: bool) -> None:
        built = not loading
        while True:
            try:
                if not built:
                    self._build()
                test.check()
            except Exception as error:
                # A batch that is too large for the memory says nothing against the tier.
                if not loading and isinstance(error.__context__ or error, torch.OutOfMemoryError):
                    raise
                self._step_down(error)
                built = False
            else:
                self._checked.add(shape)
                return

    def _build(self) -> None:
        self._checked.clear()
        if self.tier is Tier.EAGER:
            self.run_with(EagerRunner)
            return
        substitutes = compiled(self.blocks()) if self._compiles and self.tier is not Tier.GRAPH else NO_SUBSTITUTES
        if self.tier is Tier.KERNELS:
            substitutes = {**substitutes, **self.fused_blocks(substitutes)}
        self.run_with(partial(GraphRunner, substitutes=substitutes))

    def _step_down(self, error: Exception) -> None:
        """Raises if there is no tier left."""
        if self.tier is Tier.EAGER:
            raise error
        cause = _cause(error)
        if "compiler" in cause.lower() or "Python.h" in cause or "CalledProcessError" in cause:
            cause += " Triton needs a C compiler and Python's headers; on Ubuntu, install gcc and python3-dev."
        failure = (
            f"The tier '{self.tier.value}' failed on {describe(self.device)} with torch {torch.__version__}. {cause}"
        )
        if self._asked_for:
            raise DeviceError(f"{failure} Omit {_OPTION_FOR[self.tier]} to allow a slower tier.") from error
        del self._tiers[0]
        _log.warning(f"{failure} Trying the slower tier '{self.tier.value}'.")
