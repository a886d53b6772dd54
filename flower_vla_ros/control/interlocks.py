"""The conditions outside the policy and the sensors that must hold for the robot to move."""

from flower_vla_ros.control.causes import Code, StopCause
from flower_vla_ros.control.clock import Now
from flower_vla_ros.control.emergency_stop import PRESSED
from flower_vla_ros.robots.profile import Profile


class Interlocks:
    """The emergency stop, the dead-man button, and problems that were found in the ROS graph."""

    def __init__(self, profile: Profile) -> None:
        self._safety = profile.safety
        self._emergency_pressed: bool | None = None
        self._emergency_message = ""
        self._dead_man_ns: int | None = None
        self._blocks: dict[Code, StopCause] = {}

    def set_emergency_stop(self, pressed: bool | None, message: str | None = None) -> StopCause | None:
        """Returns the cause if this must stop the robot. None for `pressed` means that it is no longer known."""
        self._emergency_pressed = pressed
        self._emergency_message = message or PRESSED
        if pressed is False:
            return None
        happened = "was pressed" if self._emergency_message == PRESSED and pressed else "could not be heard"
        return StopCause(Code.EMERGENCY_STOP, f"The emergency stop {happened}.")

    def set_dead_man(self, held: bool, now: Now) -> None:
        self._dead_man_ns = now.steady_ns if held else None

    def block(self, code: Code, message: str | None) -> None:
        """Reports a problem that keeps both the policy and a person from commanding. A message of None clears it."""
        if message:
            self._blocks[code] = StopCause(code, message)
        else:
            self._blocks.pop(code, None)

    def problem(self) -> StopCause | None:
        """Why nobody may command the robot."""
        if self._emergency_pressed:
            return StopCause(Code.EMERGENCY_STOP, self._emergency_message)
        if self._emergency_pressed is None and self._safety.emergency_stop:
            topics = " and ".join(button.topic for button in self._safety.emergency_stop)
            message = f"The state of the emergency stop is unknown. Publish it on {topics}, latched or repeated."
            return StopCause(Code.EMERGENCY_STOP, message)
        return next((cause for code, cause in self._blocks.items() if code is not Code.OUTPUT_NOT_READY), None)

    def output_problem(self) -> StopCause | None:
        """An output without a checked listener. It is reported last, since a robot that is off explains it."""
        return self._blocks.get(Code.OUTPUT_NOT_READY)

    def policy_problem(self, now: Now) -> StopCause | None:
        """Why the policy may not command the robot, although a person may."""
        if not (button := self._safety.dead_man):
            return None
        if self._dead_man_ns is None:
            return StopCause(Code.DEAD_MAN, f"The dead-man button on {button.topic} is not held. Hold it down.")
        if now.steady_ns - self._dead_man_ns > self._safety.dead_man_timeout_s * 1e9:
            message = f"The dead-man button on {button.topic} has gone silent. Make its driver repeat its messages."
            return StopCause(Code.DEAD_MAN, message)
        return None
