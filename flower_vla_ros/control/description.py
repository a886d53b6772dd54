"""Keeps the robot model up to date with the URDFs that arrive on the description topic."""

from collections.abc import Collection, Iterable

from flower_vla_ros.control.causes import Code, StopCause
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.robots.robot_model import RobotModel, described_joints

_KEPT_URDFS = 8


class Description:
    def __init__(self, profile: Profile, channels: Collection[str], urdfs: Iterable[str] = ()) -> None:
        """`channels` are those that will be commanded, and `urdfs` those that have arrived so far."""
        self._profile, self._channels = profile, channels
        self.model: RobotModel | None = None
        self._error = ""
        self._fault = ""
        """What is wrong with a URDF that is, or may be, this robot's. It lasts until a good one arrives."""
        self.urdfs: list[str] = []
        """They are kept because a latched topic sends each only once, and the next policy may need other limits."""
        self._build(None)
        for urdf in urdfs:
            self.add(urdf)

    @property
    def problem(self) -> StopCause | None:
        message = self._fault or (None if self.model else self._error)
        return StopCause(Code.DESCRIPTION_UNUSABLE, message) if message else None

    def add(self, urdf: str) -> None:
        self.urdfs = [*(earlier for earlier in self.urdfs if earlier != urdf), urdf][-_KEPT_URDFS:]
        self._build(urdf)

    def _build(self, urdf: str | None) -> None:
        of_robot = urdf is not None
        try:
            of_robot = of_robot and bool(described_joints(self._profile, urdf).keys() & self._profile.joints.keys())
            model = RobotModel(self._profile, self._channels, urdf)
        except FlowerError as error:
            if self._profile.urdf:
                raise  # The profile names a file, so no better URDF can arrive.
            self._error = str(error)
            if of_robot:
                self._fault = self._error
            return
        # A gripper's or a camera's driver may publish its own URDF on the same topic.
        if model.described or not (self.model and self.model.described):
            self.model = model
        if model.described:
            self._fault = ""
