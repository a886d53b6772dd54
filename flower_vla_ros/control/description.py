"""Keeps the robot model up to date with the URDFs that arrive on the description topic."""

from collections.abc import Collection, Iterable

from flower_vla_ros.control.causes import Code, StopCause
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.robots.robot_model import RobotModel

_KEPT_URDFS = 8


class Description:
    def __init__(self, profile: Profile, channels: Collection[str], urdfs: Iterable[str] = ()) -> None:
        """`channels` are those that will be commanded, and `urdfs` those that have arrived so far."""
        self._profile, self._channels = profile, channels
        self.model: RobotModel | None = None
        self._error = ""
        self.urdfs: list[str] = []
        """They are kept because a latched topic sends each only once, and the next policy may need other limits."""
        self._build(None)
        for urdf in urdfs:
            self.add(urdf)

    @property
    def problem(self) -> StopCause | None:
        return None if self.model else StopCause(Code.DESCRIPTION_UNUSABLE, self._error)

    def add(self, urdf: str) -> None:
        self.urdfs = [*(earlier for earlier in self.urdfs if earlier != urdf), urdf][-_KEPT_URDFS:]
        self._build(urdf)

    def _build(self, urdf: str | None) -> None:
        try:
            model = RobotModel(self._profile, self._channels, urdf)
        except FlowerError as error:
            if self._profile.urdf:
                raise  # The profile names a file, so no better URDF can arrive.
            self._error = str(error)
            return
        # A gripper's or a camera's driver may publish its own URDF on the same topic.
        if model.described or not (self.model and self.model.described):
            self.model = model
