"""The run state: who commands the robot, when that ends, and why nothing moves."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

from flower_vla_ros.control.grasp_memory import GraspMemory
from flower_vla_ros.control.limits.command_limiter import CommandLimiter, Measured
from flower_vla_ros.control.limits.joints import Hits
from flower_vla_ros.control.parameters import Schedule
from flower_vla_ros.control.plan import Playback
from flower_vla_ros.control.scheduler import Request, Scheduler
from flower_vla_ros.control.sensor_buffer import SensorBuffer
from flower_vla_ros.control.teleop import TeleopGoals
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import ActionChunk, PolicySpec
from flower_vla_ros.robots.action_map import ActionMap, as_commands
from flower_vla_ros.robots.channels import CARTESIAN, VELOCITIES, Values
from flower_vla_ros.robots.command_topics import TeleopStream
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.robots.robot_model import RobotModel

Authority = Literal["stopped", "policy", "teleop"]

_HOLD_REPEATS = 3
_RETRY_NS = 10**9


class Now(NamedTuple):
    ros_ns: int
    """Times input ages and plans."""
    steady_ns: int
    """Monotonic. Times the worker, the dead-man button and teleop input, also while a simulation is paused."""


class Supervisor:
    """Feed it inputs, answer its requests, and send what `tick` returns once in each command period."""

    def __init__(
        self, profile: Profile, spec: PolicySpec | None, schedule: Schedule | None = None, *, simulated: bool = False
    ) -> None:
        """Without a `spec` it only passes teleop through. A `simulated` robot that teleports has been reset."""
        self.profile, self._schedule, self._simulated = profile, schedule or Schedule(), simulated
        self.mapping = ActionMap(profile, spec) if spec else None
        if not (self.mapping or profile.teleop.inputs):
            raise FlowerError(f"There is no checkpoint, and profile {profile.name} has no teleop.inputs. Give either.")
        self.scheduler = Scheduler(self.mapping, self._schedule) if self.mapping else None
        self.inputs = SensorBuffer(profile, self.mapping)
        self.channels = profile.teleop_channels.union(self.mapping.channels if self.mapping else ())
        self.authority: Authority = "stopped"
        self.stop_reason = "Not started."
        self.faulted = self.was_stopped = False
        self.instruction = ""
        self.limit_hits: Hits = Counter()
        self.body: RobotModel | None = None
        self.body_problem = ""
        self.describe(None)

        self._teleop = TeleopGoals(profile)
        self._push_takes_over = False
        self._blocks: dict[str, tuple[str | None, bool]] = {}
        self._emergency: bool | None = None
        self._dead_man_ns: int | None = None
        self._motion: CommandLimiter | None = None
        self._playback: Playback | None = None
        self._holds: list[Values] = []
        self._grips = GraspMemory(profile)
        self._last_command: Values = {}
        self._in_flight: tuple[Request, int] | None = None
        self._answer_wanted = False
        self._failure: tuple[str, int] | None = None
        self._seen_ns = self._ticked_ns = 0
        self._cleared_ns: int | None = None

    # Inputs. Cameras and the end-effector pose go straight to `inputs`, after `sync_clock`.

    def describe(self, urdf: str | None) -> None:
        try:
            body = RobotModel(self.profile, self.channels, urdf)
        except FlowerError as error:
            if self.profile.urdf:
                raise
            self.body_problem = str(error)
            return
        if self.body and self.body.described and not body.described:
            return  # A gripper's or a camera's driver may publish its own on the same topic.
        if self.body and self._motion and body.differs(self.body, self._motion.joints, self.inputs.positions()):
            self._halt(f"{self.profile.description_topic} has brought other limits or another tip. Check it.")
        self.body = body

    def sync_clock(self, now: Now) -> None:
        rewound = now.ros_ns < self._seen_ns
        self._seen_ns = now.ros_ns
        if rewound:
            self._ticked_ns = now.ros_ns
            self.reset(now)

    def on_joints(self, positions: Mapping[str, float], header_ns: int, now: Now) -> None:
        self.sync_clock(now)
        self.inputs.add_joints(positions, header_ns, now.ros_ns)
        if not self._motion:
            self._grips.observe(positions)
        if self._motion and self.body and (jumped := self.inputs.jumped_joint(positions, self.body.limits)):
            if self._simulated:
                self.reset(now)
            else:
                self._let_go()
                self._halt(f"Joint {jumped} jumped further than it can move. Check its sensor and its publishers.")

    def on_teleop(self, stream: TeleopStream, values: Values, now: Now) -> None:
        if self._teleop.add(stream, values, now.steady_ns):
            self.on_push(now)

    def on_push(self, now: Now) -> None:
        """Takes over from the policy, or after its fault."""
        if self._push_takes_over:
            with suppress(FlowerError):
                self.take_over(now)

    def on_emergency_stop(self, pressed: bool | None) -> None:
        """None means that its state is no longer known."""
        self._emergency = pressed
        if pressed is not False:
            self.stop(f"The emergency stop {'was pressed' if pressed else 'lost its publisher'}.")

    def on_dead_man(self, held: bool, now: Now) -> None:
        self._dead_man_ns = now.steady_ns if held else None
        self.supervise(now)

    def block(self, source: str, problem: str | None, *, policy_only: bool = False) -> None:
        """Sets or, with None, clears a cause to stop that was found outside."""
        self._blocks[source] = (problem, policy_only)

    def set_instruction(self, instruction: str) -> None:
        instruction = "" if instruction.isspace() else instruction
        if instruction != self.instruction:
            self.instruction, self._failure = instruction, None
            if self.authority == "policy":
                self._discard()
            self._answer_wanted = False

    # Services. Those that can fail raise the cause.

    def start(self, now: Now) -> None:
        """Hands the robot to the policy or, if there is none, to the person."""
        if not self.mapping:
            self.take_over(now)
        elif self.authority != "policy":
            self._hand_to("policy", now)

    def take_over(self, now: Now) -> None:
        if not self.profile.teleop.inputs:
            raise FlowerError(f"Profile {self.profile.name} has no teleop.inputs to take over with. Add them.")
        if self.authority != "teleop":
            self._hand_to("teleop", now)

    def stop(self, reason: str) -> None:
        """Latched until a start or a deliberate takeover."""
        self._push_takes_over, self.was_stopped = False, True
        self._halt(reason, fault=False)

    def succeed(self, earlier: "Supervisor", reason: str) -> None:
        """Stopped, and with what outlasts a stop."""
        self.instruction, self._grips = earlier.instruction, earlier._grips
        self.stop(reason)

    def reset(self, now: Now) -> None:
        """Forgets the episode. Whoever was in control carries on from wherever the robot is next measured."""
        self._let_go()
        self.inputs.clear()
        if self._simulated:
            self._grips = GraspMemory(self.profile)
        self._cleared_ns = now.ros_ns
        if self.scheduler:
            self.scheduler.reseed()

    # Inference.

    def request(self, now: Now) -> Request | None:
        """What to predict now, if anything. Every request must be answered by `deliver`."""
        self.supervise(now)
        if not self.scheduler or self._in_flight or not self.instruction or self.inputs.problem(now.ros_ns):
            return None
        self._answer_wanted = self.authority == "policy"
        # After a failure, trial predictions find out when its cause has gone. They are never played.
        retry = self._failure and now.steady_ns >= self._failure[1] + _RETRY_NS
        if not (retry or (self._answer_wanted and self.scheduler.is_due(self.inputs.newest_stamp_ns()))):
            return None
        request = self.scheduler.request(self.inputs.snapshot(), self.instruction)
        self._in_flight = (request, now.steady_ns)
        return request

    def deliver(self, request: Request, result: ActionChunk | BaseException, now: Now) -> bool:
        """Whether the result became the plan."""
        assert self.scheduler
        assert self.mapping
        self.supervise(now)
        self._in_flight = None
        if failure := self.scheduler.fault_in(result):
            if request.instruction == self.instruction:
                self._failure = (failure, now.steady_ns)
                self.supervise(now)
            return False
        self._failure = None
        if isinstance(result, BaseException) or not self._answer_wanted or self._problem("policy", now):
            return False
        played_ns = self._ticked_ns + round(self.profile.period_s * 1e9) if self._motion else now.ros_ns
        plan = self.scheduler.adopt(request, result.actions, now.ros_ns, played_ns)
        if plan:
            self._motion = self._motion or self._engage(self.mapping.channels, now)
            self._playback = Playback(plan, self.mapping, self._motion, played_ns)
        elif self.scheduler.too_slow:
            self._halt(self.scheduler.too_slow)
        return plan is not None

    # Commands.

    def supervise(self, now: Now) -> None:
        """Stops for any cause that has arisen. Call it also while the ROS clock stands still."""
        self.sync_clock(now)
        if self.authority == "stopped":
            return
        problem = self._problem(self.authority, now, inputs=not self._awaits_inputs(now))
        if problem:
            self._halt(problem)

    def tick(self, now: Now) -> Values | None:
        """The command to send now. None before the first start, and soon after a stop."""
        self.supervise(now)
        if hold := self.take_hold(new_only=self.authority == "teleop" or self._motion is not None):
            return hold
        if self.authority == "teleop" and not self._motion and not self._problem("teleop", now):
            self._motion = self._engage(self.profile.teleop_channels, now)
        if not self._motion or now.ros_ns <= self._ticked_ns:
            return None
        self._holds = []
        elapsed_s, self._ticked_ns = (now.ros_ns - self._ticked_ns) / 1e9, now.ros_ns
        measured = self.measured()
        if self._motion.effector and measured.pose:
            self._motion.effector.observe(measured.pose, elapsed_s)
        if self.authority == "teleop":
            goals = self._grips.without_release(self._teleop.goals(now.steady_ns), measured.commands)
        else:
            goals = self._playback.goals(now.ros_ns + round(self.profile.period_s * 1e9)) if self._playback else {}
        self._last_command = command = self._motion.step(goals, measured, elapsed_s)
        self._grips.remember(command, measured.commands, by_policy=self.authority == "policy")
        return command

    def take_hold(self, *, new_only: bool = False) -> Values | None:
        """A hold is sent a few times, and then nothing more. The first need not wait for a tick."""
        return self._holds.pop() if len(self._holds) >= (_HOLD_REPEATS if new_only else 1) else None

    def status(self, now: Now) -> str:
        """The authority, a colon, and what is happening or why nothing is."""
        if self.authority == "stopped":
            problem = self._problem("policy" if self.mapping else "teleop", now, starting=True)
            if problem and self.faulted and problem.split(":")[0] == self.stop_reason.split(":")[0]:
                return f"stopped: {problem}"
            rest = "" if problem == self.stop_reason else f" {problem or 'Ready: call ~/start.'}"
            return f"stopped: {self.stop_reason}{rest}"
        if problem := self._problem(self.authority, now):
            return f"{self.authority}: waiting after a reset. {problem}"
        if self.authority == "teleop" or not self.scheduler:
            kept = ", ".join(sorted(self._grips.kept.intersection(self.profile.teleop_channels)))
            grasp = f" To take {kept}, close the leader's as far." if kept else ""
            return f"teleop: a person is in control.{grasp}" + (" Call ~/start to hand back." if self.mapping else "")
        if not self.scheduler.plan:
            return "policy: waiting for a first chunk."
        moving = now.ros_ns < self.scheduler.plan.end_ns
        return f"policy: {'commanding' if moving else 'holding until the next chunk'}, mode {self.scheduler.mode}."

    def measured(self) -> Measured:
        positions = self.inputs.positions()
        assert self.body
        pose = self.inputs.pose.values[-1] if self.inputs.pose.values else self.body.tip_pose(positions)
        return Measured(as_commands(self.profile, positions), pose)

    def _driven(self, authority: Authority) -> Collection[str]:
        return self.mapping.channels if authority == "policy" and self.mapping else self.profile.teleop_channels

    def _problem(self, authority: Authority, now: Now, *, inputs: bool = True, starting: bool = False) -> str | None:
        """Why `authority` may not command. Nothing that only concerns the policy blocks a person."""
        if self._emergency:
            return "The emergency stop is pressed. Release it."
        if self._emergency is None and (switch := self.profile.safety.emergency_stop):
            return f"The state of the emergency stop is unknown. Publish it on {switch.topic}, latched or repeated."
        for problem, policy_only in self._blocks.values():
            if problem and (authority == "policy" or not policy_only):
                return problem
        if self.body is None:
            return self.body_problem
        if authority == "policy" and (problem := self._policy_problem(now)):
            return problem
        if not inputs:
            return None
        effector = self.profile.end_effector
        pose = bool(effector and effector.pose_topic and CARTESIAN.intersection(self._driven(authority)))
        problem = self.inputs.problem(now.ros_ns, cameras=authority == "policy", pose=pose)
        if not problem and starting and authority == "policy":
            measured = self.measured()
            return self.body.out_of_bounds(self._driven(authority), measured.commands, measured.pose)
        return problem

    def _policy_problem(self, now: Now) -> str | None:
        safety, timeout_s = self.profile.safety, self._schedule.inference_timeout_s
        if safety.dead_man and self._dead_man_ns is None:
            return f"The dead-man button on {safety.dead_man.topic} is not held. Hold it."
        if safety.dead_man and now.steady_ns - (self._dead_man_ns or 0) > safety.dead_man_timeout_s * 1e9:
            return f"The dead-man button on {safety.dead_man.topic} has gone silent. Make its driver repeat messages."
        if self._in_flight and now.steady_ns - self._in_flight[1] > timeout_s * 1e9:
            return f"Inference has hung for over {timeout_s:g} s. Restart the node, or raise inference_timeout_s."
        if self._failure:
            return self._failure[0]
        return None if self.instruction else "There is no instruction. Set instruction:=, or publish on ~/instruction."

    def _awaits_inputs(self, now: Now) -> bool:
        """A reset empties the buffers; they get as long to refill as an input may be old."""
        grace_ns = self.profile.safety.max_input_age_s * 1e9
        return self._cleared_ns is not None and not self._motion and now.ros_ns - self._cleared_ns <= grace_ns

    def _hand_to(self, authority: Authority, now: Now) -> None:
        self.sync_clock(now)
        if problem := self._problem(authority, now, starting=True):
            raise FlowerError(problem)
        self._halt("", fault=False)
        self.authority, self._push_takes_over = authority, authority == "policy"

    def _engage(self, driven: Collection[str], now: Now) -> CommandLimiter:
        assert self.body
        # Just after a command the robot still lags it, so starting at the measurement would be a step backwards.
        if now.ros_ns - self._ticked_ns > self.profile.safety.max_input_age_s * 1e9:
            self._last_command = {}
        sent = self._grips.commands | self._last_command
        dimensions = self.mapping.dimensions if self.mapping and self.authority == "policy" else {}
        self._ticked_ns = now.ros_ns - round(self.profile.period_s * 1e9)
        binary = [name for name, dimension in dimensions.items() if dimension.binary]
        return CommandLimiter(self.profile, self.body, driven, self.measured(), sent, binary, self.limit_hits)

    def _discard(self) -> Values:
        """Drops the plan and any chunk in flight, and returns the hold."""
        self._playback, self._answer_wanted = None, False
        if self.scheduler:
            self.scheduler.discard()
        return self._motion.freeze() if self._motion else {}

    def _halt(self, reason: str, *, fault: bool = True) -> None:
        if hold := self._discard():
            self._holds = [hold] * _HOLD_REPEATS
        self._motion, self.authority, self.stop_reason, self.faulted = None, "stopped", reason, fault

    def _let_go(self) -> None:
        """Zeroes velocities but holds no position, since the robot may now be somewhere else."""
        hold = self._discard() or (self._holds[0] if self._holds else {})
        velocities = {name: 0.0 for name in hold if name in VELOCITIES}
        self._holds = [velocities] * _HOLD_REPEATS if velocities else []
        self._motion, self._last_command = None, {}
