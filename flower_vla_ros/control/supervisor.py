"""Decides who commands the robot, and turns sensor readings into commands. `Supervisor.step` is the way through."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from flower_vla_ros.control.causes import DISAGREEMENTS, JUMPS, STOP_REQUESTED, Code, StopCause
from flower_vla_ros.control.clock import Now
from flower_vla_ros.control.description import Description
from flower_vla_ros.control.grasp_memory import GraspMemory
from flower_vla_ros.control.inference import Answer, Inference, InlinePredictor, Predictor
from flower_vla_ros.control.instruction import instruction_problem
from flower_vla_ros.control.interlocks import Interlocks
from flower_vla_ros.control.limits.command_limiter import CommandLimiter, Measured
from flower_vla_ros.control.limits.joints import Hits
from flower_vla_ros.control.monitors.obedience import ObedienceMonitor
from flower_vla_ros.control.parameters import Schedule
from flower_vla_ros.control.plan import Playback
from flower_vla_ros.control.scheduler import Scheduler
from flower_vla_ros.control.sensor_buffer import SensorBuffer
from flower_vla_ros.control.state import Authority, Loading, Running, State, StateMachine, Stopped, Target, Waiting
from flower_vla_ros.control.teleop import TeleopGoals
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Policy
from flower_vla_ros.robots.action_map import ActionMap, as_commands
from flower_vla_ros.robots.channels import Values
from flower_vla_ros.robots.command_topics import TeleopStream
from flower_vla_ros.robots.profile import Profile

Verdict = Literal["adopted", "late", "discarded"]


@dataclass
class Step:
    """What one call of `Supervisor.step` did, and what its caller has to send."""

    command: Values | None = None
    answer: Answer | None = None
    """The prediction that arrived in this step."""
    verdict: Verdict | None = None
    """What became of that prediction."""
    started_from: Values | None = None
    """After a start, the measured positions. Gripper goals that were sent before it no longer count."""
    paused: bool = False
    """In lockstep, a prediction is still running. Call `step` again, at the same ROS time, once it has finished."""


class Supervisor:
    """Give it every input as it arrives, call `step`, and send the command that `step` returns."""

    def __init__(
        self,
        profile: Profile,
        schedule: Schedule | None = None,
        predictor: Predictor | None = None,
        *,
        autostart: bool = False,
        simulated: bool = False,
        simulated_delay_s: float | None = None,
        dry_run: bool = False,
    ) -> None:
        """It begins stopped and without a policy. If a `simulated` robot jumps, that is a reset and not a fault."""
        self.profile, self._schedule, self._simulated = profile, schedule or Schedule(), simulated
        self._period_ns = round(profile.period_s * 1e9)
        self._max_input_age_ns = profile.safety.max_input_age_s * 1e9
        self._refill_ns = self._max_input_age_ns + profile.safety.settle_s * 1e9
        self._in_lockstep, self._dry_run = simulated_delay_s is not None, dry_run
        self._machine = StateMachine(autostart=autostart)
        self.interlocks = Interlocks(profile)
        self.inference = Inference(
            predictor or InlinePredictor(), self._schedule.inference_timeout_s, simulated_delay_s
        )
        self.grasps = GraspMemory(profile)
        self.instruction = ""
        self._instruction_problem = instruction_problem(None, "")
        self.limit_hits: Hits = Counter()
        self._teleop = TeleopGoals(profile)
        self._disconnected: StopCause | None = None
        self._started_from: Values | None = None
        self._last_command: Values = {}
        self._last_limiter: CommandLimiter | None = None
        self._obedience: ObedienceMonitor | None = None
        self._seen_ns = self._ticked_ns = 0

        # `set_policy` replaces these together.
        self.policy: Policy | None = None
        self.mapping: ActionMap | None = None
        self.scheduler: Scheduler | None = None
        self.channels = profile.teleop_channels
        self.sensors = SensorBuffer(profile, None, simulated=simulated)
        self.description = Description(profile, self.channels)
        self.policy_version = 0
        """Counts the calls of `set_policy`. When it changes, other cameras and outputs may be needed."""
        self.load_error: BaseException | None = None
        """Why the last policy that was loaded could not be used."""

    def step(self, now: Now, *, tick: bool = False) -> Step:
        """Takes the buffered sensor data to a command. Call it after every event, and with `tick` once per period.

        A hold is returned at once. Any other command waits for a tick, so that the stream of commands stays even.
        """
        if isinstance(loading := self._machine.target, Loading) and loading.result.done():
            self._finish_loading(loading)
            return Step()  # The caller must connect the new policy's topics before anything can start.
        self._stop_on_problem(now)
        if self._machine.autostart:
            with suppress(FlowerError):
                self.start(now)
        step, self._started_from = Step(started_from=self._started_from), None

        self._request_prediction(now)  # The newest frames and joint states go to the policy.
        if self.inference.pauses_simulation:
            step.paused = True
            return step
        step.answer, playable = self.inference.collect(self._machine.generation, now)
        if step.answer:
            step.verdict = self._on_prediction(step.answer, playable, now)  # Its chunk becomes the plan.
        step.command = self._machine.take_hold(repeat=False)
        if tick and not step.command:
            step.command = self._next_command(now)  # The plan's next goal passes through the limits.
        step.command = step.command and self.grasps.with_halts(step.command)
        return step

    # The state, for reading.

    @property
    def state(self) -> State:
        return self._machine.state

    @property
    def authority(self) -> Authority:
        return self._machine.authority

    @property
    def default_authority(self) -> Authority:
        """Who is given control by `start`."""
        return "policy" if self.policy else "teleop"

    @property
    def cause(self) -> StopCause | None:
        """Why the robot is stopped, or None if it is not."""
        return target.cause if isinstance(target := self._machine.target, Loading | Stopped) else None

    @property
    def fault(self) -> StopCause | None:
        return cause if (cause := self.cause) and cause.is_fault else None

    @property
    def is_slowing(self) -> bool:
        return self._machine.is_slowing

    @property
    def is_loading(self) -> bool:
        return isinstance(self._machine.target, Loading)

    @property
    def will_autostart(self) -> bool:
        return self._machine.autostart

    def measured(self) -> Measured:
        positions, poses = self.sensors.positions(), self.sensors.pose.values
        assert self.description.model
        pose = poses[-1] if poses else self.description.model.tip_pose(positions)
        return Measured(as_commands(self.profile, positions), pose)

    def problem(self, authority: Authority, now: Now, *, sensors: bool = True) -> StopCause | None:
        """Why `authority` may not command the robot. What concerns only the policy never blocks a person."""
        if self._disconnected:
            return self._disconnected
        if isinstance(loading := self._machine.target, Loading):
            return StopCause(Code.LOADING, f"Loading {loading.checkpoint}. The robot can be started after that.")
        if not self.policy_version:
            return StopCause(Code.LOADING, "No policy has been loaded yet.")
        problem = self.interlocks.problem() or self.description.problem
        if authority == "policy" and not problem:
            problem = self.interlocks.policy_problem(now) or self.inference.problem(now)
            problem = problem or self._instruction_problem
        if problem or not sensors:
            return problem
        effector = self.profile.end_effector
        pose = bool(effector and effector.pose_topic and self.profile.moves_tip(self._driven(authority)))
        # A simulator in lockstep sends no second measurement until the first is answered, and a reset one is believed.
        settled = not (self._in_lockstep or (self._simulated and self.authority != "stopped"))
        return self.sensors.problem(now.ros_ns, cameras=authority == "policy", pose=pose, settled=settled)

    def start_problem(self, authority: Authority, now: Now) -> StopCause | None:
        """Why `authority` may not be given control. Only a person may start with the robot outside its limits."""
        problem = self.problem(authority, now) or self.interlocks.output_problem()
        if problem or authority != "policy":
            return problem
        assert self.description.model
        measured = self.measured()
        outside = self.description.model.out_of_bounds(self._driven(authority), measured.commands, measured.pose)
        return StopCause(Code.OUT_OF_LIMITS, outside) if outside else None

    # Requests. One that is refused raises FlowerError with the reason.

    def start(self, now: Now) -> None:
        """Gives control to the policy or, if there is none, to the person at the teleop device."""
        self._hand_to(self.default_authority, now)

    def take_over(self, now: Now) -> None:
        """Gives control to the person at the teleop device."""
        self._hand_to("teleop", now)

    def stop(self, cause: StopCause = STOP_REQUESTED, *, position_lost: bool = False) -> None:
        """Holds the robot until the next start or takeover."""
        target = self._machine.target
        stopped = replace(target, cause=cause) if isinstance(target, Loading) else Stopped(cause)
        of_camera = any(cause.subject == camera.label for camera in self.sensors.cameras.values())
        self._transition(stopped, position_lost=position_lost, gently=cause.can_wait or of_camera)

    def reset(self, now: Now, *, keep_monitors: bool = False) -> None:
        """Forgets the frames and the plan. Whoever is in control carries on from where the robot is next measured."""
        target = self._machine.target if self.cause else Waiting(self.authority, reset_ns=now.ros_ns)
        # Only a simulated robot can be somewhere else from one moment to the next.
        self._transition(target, position_lost=True, gently=not self._simulated)
        self.sensors.clear(keep_monitors=keep_monitors)
        if self._simulated:
            self.grasps = GraspMemory(self.profile)
        if self.scheduler:
            self.scheduler.reseed()

    def set_instruction(self, instruction: str) -> None:
        """A new instruction discards the plan, and the robot brakes until a chunk for it arrives."""
        instruction = "" if instruction.isspace() else instruction
        if instruction != self.instruction:
            self.instruction = instruction
            self._instruction_problem = instruction_problem(self.policy, instruction)
            self.inference.clear_failure()
            if self.authority == "policy":
                target = self._machine.target
                self._transition(replace(target, playback=None) if isinstance(target, Running) else target)

    def set_policy(self, policy: Policy | None) -> None:
        """Replaces the policy while the robot is stopped. With None, only teleop commands are passed through."""
        self._require_stopped()
        if not (policy or self.profile.teleop.inputs):
            raise FlowerError(
                f"There is no checkpoint, and the profile {self.profile.name} has no teleop.inputs. "
                "Set checkpoint:= to run a policy, or add teleop.inputs to pass teleop commands through."
            )
        # Whatever can refuse the policy comes first, so that a refusal leaves the old one in place.
        mapping = ActionMap(self.profile, policy.spec) if policy else None
        scheduler = Scheduler(mapping, self._schedule) if mapping else None
        channels = self.profile.teleop_channels.union(mapping.channels if mapping else ())
        self.description = Description(self.profile, channels, self.description.urdfs)
        self.policy, self.mapping, self.scheduler, self.channels = policy, mapping, scheduler, channels
        self.sensors = SensorBuffer(self.profile, mapping, simulated=self._simulated)
        self._describe_joints()
        self._instruction_problem = instruction_problem(policy, self.instruction)
        self.inference.forget_policy()
        self.policy_version, self.load_error = self.policy_version + 1, None

    def await_policy(self, checkpoint: str, result: "Future[Policy | None]") -> None:
        """Keeps the robot stopped while another thread loads a policy. The first step after that sets it."""
        self._transition(Loading(checkpoint, result, self._require_stopped()))

    def disconnect(self, cause: StopCause) -> None:
        """Stops, and forgets all that has to be heard again on a new connection. The instruction and grasps stay."""
        self.stop(cause)
        self._disconnected, self.interlocks = cause, Interlocks(self.profile)
        self.sensors.clear()
        self._last_command, self._seen_ns = {}, 0

    def connect(self) -> None:
        self._disconnected = None

    def remaining_braking(self) -> Iterator[Values]:
        """Takes the commands that slow the robot down, for a caller that sends one per period instead of ticking."""
        while self._machine.is_slowing:
            yield self._machine.slow_down(self.profile.period_s)

    def remaining_holds(self) -> Iterator[Values]:
        """Takes all the holds that are still to be sent, for a caller that can't wait for the next ticks."""
        if self._machine.is_slowing:
            self._transition(self._machine.target, gently=False)
        while hold := self._machine.take_hold(repeat=True):
            yield hold

    # Inputs. Camera frames and the end effector's pose are added to `sensors` directly, after `sync_clock`.

    def sync_clock(self, now: Now) -> None:
        """Resets if ROS time has jumped back."""
        rewound, self._seen_ns = now.ros_ns < self._seen_ns, now.ros_ns
        if rewound:
            self._ticked_ns = now.ros_ns - self._period_ns
            self.reset(now)

    def set_urdf(self, urdf: str) -> None:
        before, state = self.description.model, self.state
        self.description.add(urdf)
        self._describe_joints()
        after = self.description.model
        if not (isinstance(state, Running) and before and after):
            return
        if after.differs(before, state.limiter.joints, self.sensors.positions()):
            message = f"{self.profile.description_topic} has changed the joint limits or the end effector. Check it."
            self.stop(StopCause(Code.DESCRIPTION_CHANGED, message))

    def on_joints(self, positions: Mapping[str, float], header_ns: int, now: Now) -> None:
        self.sync_clock(now)
        self.sensors.add_joints(positions, header_ns, now.ros_ns)
        self.grasps.track(positions, now.ros_ns)
        if not self._machine.limiter:
            self.grasps.observe(positions)

    def on_teleop(self, stream: TeleopStream, values: Values, now: Now) -> None:
        if self._teleop.add(stream, values, now.steady_ns):
            self.on_push(now)

    def on_push(self, now: Now) -> None:
        """A push on the teleop device takes over from the policy, also after its fault. It ends no other stop."""
        if self._machine.push_takes_over:
            with suppress(FlowerError):
                self.take_over(now)

    def on_emergency_stop(self, pressed: bool | None, message: str | None = None) -> None:
        """None means that its state is no longer known. `message` says why it counts as pressed."""
        if cause := self.interlocks.set_emergency_stop(pressed, message):
            self.grasps.halt()
            self.stop(cause)

    def on_dead_man(self, held: bool, now: Now) -> None:
        self.interlocks.set_dead_man(held, now)
        self._stop_on_problem(now)

    # The stages of a step.

    def _finish_loading(self, loading: Loading) -> None:
        self._transition(Stopped(loading.cause))
        try:
            self.set_policy(loading.result.result())
        except Exception as error:
            self.load_error = error
            self.stop(StopCause(Code.LOAD_FAILED, f"{loading.checkpoint} could not be loaded. {error}"))

    def _stop_on_problem(self, now: Now) -> None:
        self.sync_clock(now)
        if self._machine.is_slowing:
            self._cut_braking_short(now)
        if not isinstance(target := self._machine.target, Waiting | Running):
            return
        # A reset empties the sensor buffers. They get as long to refill as an input may be old, and to settle.
        reset_ns = target.reset_ns if isinstance(target, Waiting) else None
        refilling = reset_ns is not None and now.ros_ns - reset_ns <= self._refill_ns
        problem = self.problem(target.authority, now)
        if refilling and problem and problem.code is not Code.RIVAL_SENSOR:
            problem = self.problem(target.authority, now, sensors=False)
        problem = problem or self.interlocks.output_problem()
        if not problem:
            return
        if self._simulated and problem.code in JUMPS:
            self.reset(now, keep_monitors=True)  # They will tell if the robot jumps back.
        else:
            self.stop(problem, position_lost=problem.code in DISAGREEMENTS)

    def _cut_braking_short(self, now: Now) -> None:
        """Braking is blind, so it ends at once if the robot may not be commanded, or is no longer where it was."""
        doubt = self.sensors.problem(now.ros_ns, cameras=False, settled=False)
        if urgent := self.interlocks.problem() or self.interlocks.output_problem():
            self.stop(urgent)
        elif doubt and self._simulated and doubt.code in JUMPS:
            self.reset(now, keep_monitors=True)
        elif doubt and doubt.code in DISAGREEMENTS:
            self.stop(doubt, position_lost=True)

    def _describe_joints(self) -> None:
        if model := self.description.model:
            self.sensors.describe_joints(model.full_turns, model.limits)

    def _request_prediction(self, now: Now) -> None:
        wanted, trial = self.authority == "policy", self.inference.is_trial_due(now) and not self.is_loading
        if not (self.policy and self.scheduler and self.instruction and (wanted or trial)):
            return
        if self.inference.request or not self._machine.may_predict:
            return
        if self.sensors.problem(now.ros_ns, settled=not self._simulated):
            return
        if trial or self.scheduler.is_due(self.sensors.newest_stamp_ns()):
            request = self.scheduler.request(self.sensors.snapshot(), self.instruction)
            self.inference.submit(self.policy, request, self._machine.generation if wanted else None, now)

    def _on_prediction(self, answer: Answer, playable: bool, now: Now) -> Verdict:
        assert self.scheduler
        assert self.mapping
        if failure := self.scheduler.fault_in(answer.result):
            if answer.request.instruction == self.instruction:
                self.inference.set_failure(failure, now)
                self._stop_on_problem(now)
            return "discarded"
        self.inference.clear_failure()
        if isinstance(answer.result, BaseException) or not playable or self.problem("policy", now):
            return "discarded"
        running = self.state if isinstance(self.state, Running) else None
        played_ns = self._ticked_ns + self._period_ns if running else now.ros_ns
        full_turns = self.description.model.full_turns if self.description.model else {}
        plan = self.scheduler.adopt(answer.request, answer.result.actions, now.ros_ns, played_ns, full_turns)
        if not plan:
            if self.scheduler.too_slow:
                self.stop(self.scheduler.too_slow)
            return "late"
        limiter = running.limiter if running else self._start_limiter(now)
        self._transition(Running("policy", limiter, Playback(plan, self.mapping, limiter, played_ns)))
        return "adopted"

    def _next_command(self, now: Now) -> Values | None:
        if self.authority == "teleop" and not self._machine.limiter and not self.problem("teleop", now):
            self._transition(Running("teleop", self._start_limiter(now)))
        if not self._machine.limiter:
            return self._machine.take_hold(repeat=True)
        if now.ros_ns <= self._ticked_ns:
            return None
        elapsed_s, self._ticked_ns = (now.ros_ns - self._ticked_ns) / 1e9, now.ros_ns
        if not isinstance(running := self.state, Running):
            self._last_command = self._machine.slow_down(elapsed_s)
            return self._last_command
        measured = self.measured()
        if self._stop_on_motion(running.limiter, measured, elapsed_s):
            if self._machine.is_slowing:
                self._last_command = self._machine.slow_down(elapsed_s)
                return self._last_command
            return self._machine.take_hold(repeat=False)
        if running.limiter.effector and measured.pose:
            running.limiter.effector.observe(measured.pose, self.sensors.pose_stamp_ns(), elapsed_s)
        if running.authority == "teleop":
            goals = self.grasps.without_release(self._teleop.goals(now.steady_ns), measured.commands)
        elif running.playback:
            goals = running.playback.goals(now.ros_ns + self._period_ns)
        else:
            self._last_command = running.limiter.brake(elapsed_s)
            return self._last_command
        self._last_command = command = running.limiter.step(goals, measured, elapsed_s)
        self.sensors.note_command({} if self._dry_run else command, elapsed_s)
        self.grasps.remember(command, measured.commands, by_policy=running.authority == "policy")
        return command

    def _stop_on_motion(self, limiter: CommandLimiter, measured: Measured, elapsed_s: float) -> bool:
        """Stops if the robot has not moved as it was told to. Returns whether it did stop."""
        command = limiter.command
        outside = limiter.workspace.problem(measured.pose) if limiter.workspace and measured.pose else None
        obedience, measured_ns = self._obedience, self.sensors.pose_stamp_ns()
        if not (cause := outside or (obedience and obedience.observe(command, measured, measured_ns, elapsed_s))):
            return False
        if obedience and cause.code in (Code.NOT_FOLLOWING, Code.BLOCKED) and (goals := obedience.relief(command)):
            limiter.retreat(goals, measured)
            self._transition(Stopped(cause))
        else:
            self.stop(cause)
        return True

    # Transitions.

    def _transition(self, target: Target, *, position_lost: bool = False, gently: bool = True) -> None:
        generation, was_moving = self._machine.generation, self._machine.limiter is not None
        was_moving |= isinstance(before := self._machine.target, Waiting) and before.reset_ns is not None
        self._machine.transition(target, position_lost=position_lost, gently=gently)
        if self.cause:
            self.sensors.note_command({})
        if self.scheduler and self._machine.generation != generation:
            self.scheduler.discard()
        if position_lost and not (gently and was_moving):
            self._last_command = {}
        if position_lost and not gently:
            self._last_limiter = None

    def _hand_to(self, authority: Authority, now: Now) -> None:
        if authority == "teleop" and not (self.profile.teleop.inputs or self.is_loading):
            raise FlowerError(f"The profile {self.profile.name} has no teleop.inputs to take over with. Add them.")
        if authority == self.authority:
            return
        self.sync_clock(now)
        if problem := self.start_problem(authority, now):
            raise FlowerError(problem.message)
        if authority == "policy" and not self._machine.limiter:
            self._instruction_problem = instruction_problem(self.policy, self.instruction, ask_server=True)
            if self._instruction_problem:
                raise FlowerError(self._instruction_problem.message)
        if self.authority == "stopped":
            self._started_from = self.measured().commands
        self._transition(Waiting(authority))

    def _require_stopped(self) -> StopCause:
        if isinstance(target := self._machine.target, Stopped):
            return target.cause
        fix = "Wait until the other one has loaded." if self.is_loading else "Call ~/stop first."
        raise FlowerError(f"The policy can be changed only while the robot is stopped. {fix}")

    def _start_limiter(self, now: Now) -> CommandLimiter:
        assert self.description.model
        # Just after a command the robot still lags behind it, so starting at the measurement would be a step backwards.
        was_reset = isinstance(waiting := self._machine.target, Waiting) and waiting.reset_ns is not None
        is_old = now.ros_ns - self._ticked_ns > self._max_input_age_ns
        if was_reset and self._obedience:
            # The robot may be somewhere else now. If it is not, starting at the measurement would let it sag further.
            is_old = not self._obedience.explains(self._last_command, self.measured(), lagging=not is_old)
        if is_old:
            self._last_command = {}
        unwrapped = self._last_limiter.unwrapped(self.measured()) if self._last_limiter else {}
        sent = unwrapped | self.grasps.continued(self._last_command)
        # A late robot may still be carrying out the last motion, and a simulated one may be returning to its start.
        lag_s = self.profile.safety.max_lag_s
        recent = now.ros_ns - self._ticked_ns < lag_s * 1e9 or was_reset
        self._ticked_ns = now.ros_ns - self._period_ns
        dimensions = self.mapping.dimensions if self.mapping and self.authority == "policy" else {}
        binary = [name for name, dimension in dimensions.items() if dimension.binary]
        model, driven = self.description.model, self._driven(self.authority)
        self._last_limiter = CommandLimiter(self.profile, model, driven, self.measured(), sent, binary, self.limit_hits)
        command, grace_s = self._last_limiter.command, lag_s if recent else 0.0
        if not self._dry_run:  # In a dry run the robot is sent nothing to follow.
            self._obedience = ObedienceMonitor(self.profile, model, command, self.measured(), grace_s)
        return self._last_limiter

    def _driven(self, authority: Authority) -> Collection[str]:
        return self.mapping.channels if authority == "policy" and self.mapping else self.profile.teleop_channels
