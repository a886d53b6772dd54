"""Why the robot was stopped, or may not start. Programs compare the code, and people read the message."""

from dataclasses import dataclass
from enum import Enum


class Code(Enum):
    # These are not faults.
    NOT_STARTED = "not_started"
    LOADING = "loading"
    STOP = "stop"
    EMERGENCY_STOP = "emergency_stop"
    SHUTDOWN = "shutdown"
    CONNECTION_LOST = "connection_lost"

    # Sensors and clocks.
    INPUT_MISSING = "input_missing"
    INPUT_STALE = "input_stale"
    INPUT_FROZEN = "input_frozen"
    INPUT_INVALID = "input_invalid"
    CLOCK_MISMATCH = "clock_mismatch"
    CLOCK_SILENT = "clock_silent"
    INPUT_UNSETTLED = "input_unsettled"
    JOINT_JUMP = "joint_jump"
    POSE_JUMP = "pose_jump"
    RIVAL_SENSOR = "rival_sensor"
    CAMERA_FROZEN = "camera_frozen"
    CAMERA_BLACK = "camera_black"
    LOCKSTEP = "lockstep"

    # The robot and its operator.
    DESCRIPTION_UNUSABLE = "description_unusable"
    DESCRIPTION_CHANGED = "description_changed"
    OUT_OF_LIMITS = "out_of_limits"
    LEFT_WORKSPACE = "left_workspace"
    OUTPUT_NOT_READY = "output_not_ready"
    CONTROLLER_MISMATCH = "controller_mismatch"
    CONTROLLER_INACTIVE = "controller_inactive"
    RIVAL_COMMANDS = "rival_commands"
    NOT_FOLLOWING = "not_following"
    BLOCKED = "blocked"
    MOVED_UNCOMMANDED = "moved_uncommanded"
    DEAD_MAN = "dead_man"

    # The policy.
    LOAD_FAILED = "load_failed"
    NO_INSTRUCTION = "no_instruction"
    INSTRUCTION_REFUSED = "instruction_refused"
    INFERENCE_FAILED = "inference_failed"
    INFERENCE_HUNG = "inference_hung"
    INFERENCE_TOO_SLOW = "inference_too_slow"
    WORKER_DIED = "worker_died"


_NOT_FAULTS = (Code.NOT_STARTED, Code.LOADING, Code.STOP, Code.EMERGENCY_STOP, Code.SHUTDOWN, Code.CONNECTION_LOST)
_CAN_WAIT = (
    *(Code.STOP, Code.SHUTDOWN, Code.NO_INSTRUCTION, Code.INSTRUCTION_REFUSED),
    *(Code.INFERENCE_FAILED, Code.INFERENCE_HUNG, Code.INFERENCE_TOO_SLOW, Code.WORKER_DIED),
)

JUMPS = (Code.JOINT_JUMP, Code.POSE_JUMP)
DISAGREEMENTS = (*JUMPS, Code.RIVAL_SENSOR)
"""After one of these, it is not known where the robot is."""


@dataclass(frozen=True)
class StopCause:
    code: Code
    message: str
    """What was found, and how to fix it."""
    subject: str = ""
    """The input that it concerns, if the code can apply to several."""

    @property
    def is_fault(self) -> bool:
        """After a fault, a push on the teleop device takes over. After any other stop it does not."""
        return self.code not in _NOT_FAULTS

    @property
    def can_wait(self) -> bool:
        """Whether there is time to brake within the acceleration limits, because nothing is wrong with the robot."""
        return self.code in _CAN_WAIT

    def continues(self, earlier: "StopCause") -> bool:
        """Whether this is still the same problem as `earlier`, although a figure in its message may have changed."""
        return self == earlier or (earlier.is_fault and (self.code, self.subject) == (earlier.code, earlier.subject))


NOT_STARTED = StopCause(Code.NOT_STARTED, "Not started.")
STOP_REQUESTED = StopCause(Code.STOP, "~/stop was called.")
SHUT_DOWN = StopCause(Code.SHUTDOWN, "The node has shut down.")
