"""The run states, and the one function that changes between them. docs/architecture.md has a diagram."""

from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Literal

from flower_vla_ros.control.causes import NOT_STARTED, Code, StopCause
from flower_vla_ros.control.limits.command_limiter import CommandLimiter
from flower_vla_ros.control.plan import Playback
from flower_vla_ros.policy import Policy
from flower_vla_ros.robots.channels import VELOCITIES, Values

Authority = Literal["stopped", "policy", "teleop"]
"""Who commands the robot."""

_HOLD_REPEATS = 2
"""How often a hold is sent again, in case a message is lost."""


@dataclass(frozen=True)
class Loading:
    """A policy is being loaded, and nobody can start the robot."""

    checkpoint: str
    result: "Future[Policy | None]"
    cause: StopCause
    """Why the robot is stopped. This still applies once the policy has loaded."""


@dataclass(frozen=True)
class Stopped:
    """Nothing is sent until a start or a takeover."""

    cause: StopCause


@dataclass(frozen=True)
class Waiting:
    """The policy or a person is in control, but there is nothing to send yet."""

    authority: Authority
    reset_ns: int | None = None
    """The ROS time of the reset that led here, if one did."""


@dataclass(frozen=True)
class Running:
    """A command is sent in every period."""

    authority: Authority
    limiter: CommandLimiter
    playback: Playback | None = None
    """None under teleop, and while the policy waits for its first chunk for a new instruction."""


@dataclass(frozen=True)
class Braking:
    """A motion is ending. It slows down, and then its hold is repeated. Only `StateMachine` creates this state."""

    hold: Values
    repeats_left: int
    then: Loading | Stopped | Waiting
    limiter: CommandLimiter | None = None
    """While the motion is still slowing down. There is no hold until then."""


Target = Loading | Stopped | Waiting | Running
State = Target | Braking

_NEXT_STATES: dict[type, tuple[type, ...]] = {
    Loading: (Loading, Stopped),
    Stopped: (Loading, Stopped, Waiting),
    Waiting: (Stopped, Waiting, Running),
    Running: (Stopped, Waiting, Running),
}


class StateMachine:
    def __init__(self, *, autostart: bool = False) -> None:
        self.state: State = Stopped(NOT_STARTED)
        self.generation = 0
        """Counts the transitions that discard the plan. A chunk is played only in the generation that requested it."""
        self.autostart = autostart
        """Whether the node is still to start by itself. The first start or stop clears it."""
        self.push_takes_over = False
        """Whether a push on the teleop device takes control. It does under the policy, and after the policy's fault."""
        self._unsent_hold: Values | None = None

    @property
    def target(self) -> Target:
        """The state or, while braking, the one that follows."""
        return self.state.then if isinstance(self.state, Braking) else self.state

    @property
    def authority(self) -> Authority:
        return target.authority if isinstance(target := self.target, Waiting | Running) else "stopped"

    @property
    def limiter(self) -> CommandLimiter | None:
        """The limiter that is moving the robot, or slowing it down."""
        return self.state.limiter if isinstance(self.state, Running | Braking) else None

    @property
    def is_slowing(self) -> bool:
        return isinstance(self.state, Braking) and self.state.limiter is not None

    @property
    def may_predict(self) -> bool:
        """A chunk that continues no plan is played from rest, so it must not be predicted while the robot brakes."""
        if isinstance(self.state, Running):
            return self.state.playback is not None or self.state.authority != "policy" or self.state.limiter.can_hold
        return not self.is_slowing

    def transition(self, target: Target, *, position_lost: bool = False, gently: bool = False) -> None:
        """Changes the state. Leaving `Running` always passes through `Braking`, which is the only way a motion ends.

        `position_lost` says that the robot may no longer be where it was commanded to be. The hold then zeroes the
        velocities but commands no position. With `gently`, a moving robot first slows down within its limits.
        """
        before = self.state
        if not isinstance(target, _NEXT_STATES[type(self.target)]):
            raise RuntimeError(f"There is no transition from {type(self.target).__name__} to {type(target).__name__}.")
        self._update_permissions(target)
        if isinstance(target, Running) and target.playback:
            self.state = target  # A new chunk continues the motion.
            return
        self.generation += 1
        if limiter := self.limiter:
            limiter.release()
        if isinstance(target, Running):
            self.state = target
        elif limiter and gently and not limiter.can_hold:
            self.state = Braking({}, _HOLD_REPEATS, target, limiter)
        elif position_lost:
            hold = limiter.freeze() if limiter else before.hold if isinstance(before, Braking) else {}
            self.state = self._brake({name: 0.0 for name in hold if name in VELOCITIES}, target)
        elif limiter:
            self.state = self._brake(limiter.freeze(), target)
        else:
            self.state = replace(before, then=target) if isinstance(before, Braking) else target

    def slow_down(self, elapsed_s: float) -> Values:
        """The next command while `is_slowing`. The last one is the hold."""
        braking = self.state
        assert isinstance(braking, Braking)
        assert braking.limiter
        if not braking.limiter.can_hold:
            return braking.limiter.brake(elapsed_s)
        self.state = Braking(hold := braking.limiter.freeze(), _HOLD_REPEATS, braking.then)
        return hold

    def take_hold(self, *, repeat: bool) -> Values | None:
        """The hold of a motion that has just ended. With `repeat`, its repetitions follow, one for each call."""
        hold, self._unsent_hold = self._unsent_hold, None
        if not hold and repeat and isinstance(braking := self.state, Braking) and not braking.limiter:
            hold, left = braking.hold, braking.repeats_left - 1
            self.state = replace(braking, repeats_left=left) if left else braking.then
        return hold

    def _brake(self, hold: Values, then: Loading | Stopped | Waiting) -> State:
        self._unsent_hold = hold or None
        return Braking(hold, _HOLD_REPEATS, then) if hold else then

    def _update_permissions(self, target: Target) -> None:
        if isinstance(target, Waiting | Running):
            self.autostart, self.push_takes_over = False, target.authority == "policy"
        else:
            self.autostart &= target.cause.code is Code.NOT_STARTED
            self.push_takes_over &= isinstance(target, Stopped) and target.cause.is_fault
