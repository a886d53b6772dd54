"""Loads a policy for serving, warms it up, and finds out what it does to frames."""

from contextlib import suppress
from dataclasses import dataclass
from typing import get_args

import numpy as np

from flower_vla_ros.common.resize import Filter, stretch
from flower_vla_ros.errors import FlowerError, NoActionError
from flower_vla_ros.loading import is_remote, load_policy
from flower_vla_ros.policy import Image, Observation, Policy, PolicySpec
from flower_vla_ros.remote.protocol import Query
from flower_vla_ros.serving.batching import predict_all
from flower_vla_ros.serving.settings import ServerSettings


@dataclass(frozen=True)
class Hosted:
    policy: Policy
    resize: Filter | None
    turns_frames: bool
    batch_sizes: tuple[int, ...] = (1,)
    """Those to warm up."""

    def warm_up(self, instruction: str | None = None) -> None:
        """Begins with the default `instruction`, so that a mistake in it is found before the long wait."""
        if instruction is not None:
            try:
                self._rehearse(instruction, 1)
            except FlowerError as error:
                raise FlowerError(f"The policy fails with --instruction {instruction!r:.80}. {error}") from None
        # The largest first: a larger batch would replace OpenVLA's cache, and with it the graphs made so far.
        for size in sorted(self.batch_sizes, reverse=True):
            self._rehearse("", size)

    def _rehearse(self, instruction: str, batch_size: int) -> None:
        spec = self.policy.spec
        query = example_query(spec, np.zeros((spec.image_size, spec.image_size, 3), np.uint8), instruction)
        # OpenVLA may find no action for a black frame, and is warm all the same.
        with suppress(NoActionError):
            predict_all(self.policy, [query] * batch_size)


def example_query(spec: PolicySpec, frame: Image, instruction: str = "") -> Query:
    state = np.zeros(len(spec.state)) if spec.state else None
    return Query(Observation(dict.fromkeys(spec.cameras, frame), instruction, state))


def host(policy: Policy, batch_sizes: tuple[int, ...] = (1,)) -> Hosted:
    side = policy.spec.image_size
    top_lit = np.zeros((side, side, 3), np.uint8)
    top_lit[: side // 2] = 255
    view = policy.model_view(top_lit)
    return Hosted(policy, _plain_resize(policy), bool(view[-1].mean() > view[0].mean()), batch_sizes)


def load(settings: ServerSettings) -> Hosted:
    if is_remote(settings.checkpoint):
        raise FlowerError("--checkpoint is another server. Pass a folder, a file, a hub id or demo.")
    from flower_vla_ros.models.devices import choose_device

    # A GPU compiles and captures each power of two on first use, which would stall every robot.
    on_gpu = choose_device(settings.load_options.get("device")).type == "cuda"
    policy = load_policy(settings.checkpoint, **settings.load_options)
    return host(policy, powers_of_two(settings.max_batch if on_gpu else 1))


def powers_of_two(limit: int) -> tuple[int, ...]:
    """Those below `limit`, and then `limit`."""
    return (*(1 << power for power in range((limit - 1).bit_length())), limit)


def _plain_resize(policy: Policy) -> Filter | None:
    """The filter that frames may go through beforehand without changing what the network sees, if there is one."""
    # A FLOWER checkpoint that does not state its image size takes it from the frames.
    if not getattr(policy, "image_size_known", True):
        return None
    side = policy.spec.image_size
    frame = np.random.default_rng(0).integers(0, 256, (side * 2 + 1, side * 3 + 1, 3), np.uint8)
    view = policy.model_view(frame).astype(int)
    for method in get_args(Filter):
        early = policy.model_view(stretch(frame, side, method))
        if early.shape == view.shape and abs(early - view).max() <= 1:
            return method
    return None
