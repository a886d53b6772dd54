"""Loads a policy for serving, and warms it up before the first client connects."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from flower_vla_ros.errors import FlowerError, NoActionError
from flower_vla_ros.loading import is_remote, load_policy
from flower_vla_ros.policy import Image, Observation, Policy, PolicyRequest, PolicySpec, checked_request
from flower_vla_ros.serving.settings import ServerSettings


@dataclass(frozen=True)
class Hosted:
    policy: Policy
    batch_sizes: tuple[int, ...] = (1,)
    """The batch sizes to warm up."""

    def warm_up(self, instruction: str | None = None) -> None:
        """Runs each batch size once.

        The default `instruction` is tried first, so that a mistake in it is reported before the long wait.
        """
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
        request = example_request(spec, instruction=instruction)
        # OpenVLA may find no action for a black frame, and is warm all the same.
        with suppress(NoActionError):
            self.policy.infer([request] * batch_size)


def example_request(spec: PolicySpec, frame: Image | None = None, instruction: str = "") -> PolicyRequest:
    """A valid request with `frame` from every camera. By default the frames are black, and of the network's size."""
    cameras = map(spec.preprocessing_for, spec.cameras)
    images = {one.camera: np.zeros((one.height, one.width, 3), np.uint8) if frame is None else frame for one in cameras}
    return checked_request(spec, Observation(images, instruction, np.zeros(len(spec.state))))


def load(settings: ServerSettings) -> Hosted:
    if is_remote(settings.checkpoint):
        raise FlowerError("--checkpoint is another server. Pass a folder, a file, a hub id or demo.")
    policy = load_policy(settings.checkpoint, **settings.load_options)
    # A GPU compiles and captures each power of two on first use, which would stall every robot.
    on_gpu = (path := getattr(policy, "fast_path", None)) and path.device.type == "cuda"
    return Hosted(policy, powers_of_two(settings.max_batch if on_gpu else 1))


def powers_of_two(limit: int) -> tuple[int, ...]:
    """The powers of two below `limit`, followed by `limit`."""
    return (*(1 << power for power in range((limit - 1).bit_length())), limit)
