"""The simulator as a ROS 2 node, on the topics that its robot's profile names."""

import array
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from builtin_interfaces.msg import Time
from geometry_msgs.msg import PoseStamped, Twist, TwistStamped
from pydantic import Field, model_validator
from rcl_interfaces.msg import IntegerRange, ParameterDescriptor
from rclpy.node import Node
from rclpy.parameter import Parameter
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image, JointState
from std_msgs.msg import Bool, Float64MultiArray, Header, String
from std_srvs.srv import Trigger
from trajectory_msgs.msg import JointTrajectory

from flower_vla_ros.common.config_files import StrictModel
from flower_vla_ros.control.sensor_buffer import Frame
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import checked_array
from flower_vla_ros.robots.command_topics import Stream, stamp_ns
from flower_vla_ros.robots.profile import load_profile
from flower_vla_ros.ros.runtime import LATCHED, STEADY
from flower_vla_ros.sim.mujoco.controllers import COMMAND_TIMEOUT_S
from flower_vla_ros.sim.mujoco.rendering import MAX_SIDE
from flower_vla_ros.sim.mujoco.world import CLOCK_START_NS, STEP_NS, World
from flower_vla_ros.sim.ros.scoring import Episodes
from flower_vla_ros.sim.tasks import find_task
from flower_vla_ros.sim.video import FILM_RATE_HZ, OVERVIEW_SIZE

_STATE_PERIOD_NS = 20_000_000
_MAX_CATCH_UP_STEPS = 25
_QUIET_NS = 200_000_000
"""After a reset, the robot ignores commands and publishes no sensors for this long.

Otherwise, commands that are still on their way would pull it back.
"""
_MAX_INTEGER = 2**63 - 1


class SimSettings(StrictModel):
    task: str = "bimanual-pick"
    seed: int = Field(0, ge=0, le=_MAX_INTEGER)
    width: int = Field(320, gt=0, le=MAX_SIDE)
    height: int = Field(240, gt=0, le=MAX_SIDE)
    camera_rate_hz: float = Field(30, ge=0.1, le=100)
    episodes: int | None = Field(None, ge=0)
    clock: bool = False
    lockstep: bool = False
    real_time_factor: float = Field(1, ge=0.01, le=100)

    @model_validator(mode="after")
    def _keeps_wall_time(self) -> "SimSettings":
        if self.real_time_factor != 1 and not (self.clock or self.lockstep):
            raise ValueError("a real-time factor needs simulation time. Add --clock, and use_sim_time:=true elsewhere.")
        return self


class SimNode(Node):
    def __init__(
        self,
        settings: SimSettings,
        on_finished: Callable[[], None] = lambda: None,
        world: World | None = None,
        **options: Any,
    ) -> None:
        """`on_finished` is called after the last of `settings.episodes`. `options` are those of rclpy's Node."""
        self.world = world or World(find_task(settings.task))
        super().__init__("sim", **options)
        self.episodes, self._on_finished = Episodes(self.world, timed=settings.episodes is not None), on_finished
        self._settings, self._profile = settings, load_profile(self.world.task.robot.profile)
        for name, value in (("seed", settings.seed), ("episode", 0)):
            natural = IntegerRange(from_value=0, to_value=_MAX_INTEGER)
            description = f"The {name} of the layout that the next ~/reset draws."
            self.declare_parameter(name, value, ParameterDescriptor(description=description, integer_range=[natural]))
        self._advertise_sensors()
        self._advertise_task()
        self._listen()
        self._policy_reset: Any = self.create_client(Trigger, "flower_vla/reset")
        self._due_ns: dict[str, float] = {}
        self._stepped_ns = time.monotonic_ns()
        self._quiet_until_ns = 0
        self.reset()
        self.create_service(Trigger, "~/reset", lambda *_: Trigger.Response(success=True, message=self.reset()))
        period_s = STEP_NS / 1e9 / settings.real_time_factor
        self.timer = self.create_timer(period_s, self._tick, clock=STEADY)

    def reset(self) -> str:
        """Begins the next episode, and returns its instruction."""
        seed, episode = (self.get_parameter(name).value for name in ("seed", "episode"))
        self.set_parameters([Parameter("episode", value=episode + 1)])
        self.episodes.begin(seed, episode)
        instruction = self.world.layout.instruction
        self._success.publish(Bool(data=False))
        self._announce_episode()
        self.get_logger().info(f"Seed {seed}, episode {episode}: {instruction}")
        return instruction

    def _announce_episode(self) -> None:
        if self.world.time_ns:
            self._quiet_until_ns = self.world.time_ns + _QUIET_NS
            if self._policy_reset.service_is_ready():
                self._policy_reset.call_async(Trigger.Request())
        self._instruction.publish(String(data=self.world.layout.instruction))

    def _advertise_sensors(self) -> None:
        # Fails now if there is no OpenGL, and keeps the first frame's cost out of the running clock.
        self.world.render("primary", self._settings.width, self._settings.height)
        profile, effector = self._profile, self._profile.end_effector
        self._cameras = {
            role: self.create_publisher(Image, camera.topic, 2) for role, camera in profile.cameras.items()
        }
        self._cameras["overview"] = self.create_publisher(Image, "overview_camera/image_raw", 2)
        self._joints = self.create_publisher(JointState, profile.joint_states[0].topic, 10)
        self._pose = effector and effector.pose_topic and self.create_publisher(PoseStamped, effector.pose_topic, 10)
        self._time = self.create_publisher(Clock, "/clock", 10) if self._settings.clock else None

    def _advertise_task(self) -> None:
        self._instruction = self.create_publisher(String, "flower_vla/instruction", LATCHED)
        self._success = self.create_publisher(Bool, "~/success", LATCHED)
        description = String(data=self.world.task.robot.description)
        self.create_publisher(String, self._profile.description_topic, LATCHED).publish(description)

    def _listen(self) -> None:
        """Subscribes to the profile's outputs, and for each to the other message type that such a controller may
        take."""
        streams = [Stream(type="JointState", topic="joint_command", joints=self.world.task.robot.joints)]
        for output in self._profile.outputs:
            controller = output.topic.rpartition("/")[0]
            if output.type == "JointTrajectory":
                other = Stream(type="Float64MultiArray", topic=f"{controller}/commands", joints=output.joints)
            elif output.drives == "base":
                other = Stream(type="TwistStamped", topic=f"{output.topic}_stamped", drives="base")
            else:
                other = Stream(type="PoseStamped", topic=f"{controller}/target_pose")
            streams += [output, other]
        kinds = (JointTrajectory, JointState, Float64MultiArray, Twist, TwistStamped, PoseStamped)
        for stream in streams:
            kind = next(kind for kind in kinds if kind.__name__ == stream.type)
            self.create_subscription(kind, stream.topic, partial(self._receive, stream), 1)

    def _receive(self, stream: Stream, message: Any) -> None:
        if self.world.time_ns < self._quiet_until_ns:
            return
        try:
            self._obey(stream, message)
        except FlowerError as error:
            self.get_logger().error(f"Ignored a command on {stream.topic}: {error}", throttle_duration_sec=1)
        else:
            self.episodes.note_command()

    def _obey(self, stream: Stream, message: Any) -> None:
        age_s = (self._now_ns() - stamp_ns(message)) / 1e9 if stamp_ns(message) else 0.0
        if stream.type == "JointTrajectory":
            self._follow(stream, message, age_s)
            return
        if stream.drives and abs(age_s) > COMMAND_TIMEOUT_S:
            raise FlowerError(f"Its stamp is {abs(age_s):.2f} s from this node's time. Check use_sim_time.")
        if stream.type in ("TwistStamped", "PoseStamped") and message.header.frame_id not in ("", "base_link"):
            raise FlowerError(f"Its frame is {message.header.frame_id!r}. Send it in base_link.")
        self.world.drives.command(stream.read(message), self._profile.period_s)

    def _follow(self, stream: Stream, message: JointTrajectory, age_s: float) -> None:
        """Follows a trajectory by the rules of ros2_control's trajectory controller, with linear interpolation."""
        names = list(message.joint_names)
        if sorted(names) != sorted(stream.joints):
            raise FlowerError(f"It names the joints {names}. Name exactly {list(stream.joints)}.")
        times = np.array([p.time_from_start.sec + p.time_from_start.nanosec / 1e9 for p in message.points]) - age_s
        if not len(times) or times[-1] < 0:
            raise FlowerError("It has no point in the future. Send at least one, with a zero stamp to start now.")
        positions = checked_array("positions", [point.positions for point in message.points], (len(times), len(names)))
        self.world.drives.follow(names, times[times >= 0], positions[times >= 0])

    def _now_ns(self) -> int:
        return CLOCK_START_NS + self.world.time_ns if self._time else time.time_ns()

    def _stamp(self) -> Time:
        seconds, nanoseconds = divmod(self._now_ns(), 10**9)
        return Time(sec=seconds, nanosec=nanoseconds)

    def _tick(self) -> None:
        # Simulation time may fall behind on a slow machine. Wall time may not, so the physics catches up with it.
        steps = 1 if self._time else round((time.monotonic_ns() - self._stepped_ns) / STEP_NS)
        if not steps:
            return
        self._stepped_ns += steps * STEP_NS
        self.world.step(min(steps, _MAX_CATCH_UP_STEPS))
        self._publish(self._stamp())
        self._keep_score()

    def _keep_score(self) -> None:
        if score := self.episodes.judge():
            self._success.publish(Bool(data=score.success))
            verdict = "succeeded" if score.success else "ran out of time"
            self.get_logger().info(f"Episode {score.episode} {verdict} after {score.time_s:.1f} s.")
        if self._settings.episodes is not None and self.episodes.is_over:
            if len(self.episodes.scores) == self._settings.episodes:
                self._on_finished()
            else:
                self.reset()

    def _publish(self, stamp: Time) -> None:
        self._publish_clock(stamp)
        if self.world.time_ns < self._quiet_until_ns:
            return
        frames_due = self._is_due("cameras", 1e9 / self._settings.camera_rate_hz)
        # Each frame has a joint state of its own moment, as in the recordings that a policy learnt from.
        if self._is_due("state", _STATE_PERIOD_NS) or frames_due:
            self._publish_state(stamp)
        for role, frame in self._photographs().items() if frames_due else ():
            self._show(role, frame, stamp)
        self._film(stamp)

    def _publish_clock(self, stamp: Time) -> None:
        if self._time:
            self._time.publish(Clock(clock=stamp))

    def _publish_state(self, stamp: Time) -> None:
        world = self.world
        joints = JointState(header=Header(stamp=stamp), name=world.task.robot.joints)
        joints.position, joints.velocity = world.joint_positions.tolist(), world.joint_velocities.tolist()
        self._joints.publish(joints)
        if self._pose:
            message, tool = PoseStamped(header=Header(stamp=stamp, frame_id="base_link")), world.tool_pose
            place, turn = message.pose.position, message.pose.orientation
            place.x, place.y, place.z = tool.position.tolist()
            turn.x, turn.y, turn.z, turn.w = tool.quaternion.tolist()
            self._pose.publish(message)

    def _photographs(self) -> dict[str, Frame]:
        size = self._settings.width, self._settings.height
        return {role: self.world.photograph(role, *size) for role in self._profile.cameras}

    def _film(self, stamp: Time) -> None:
        if self._is_due("overview", 1e9 / FILM_RATE_HZ):
            self.episodes.photograph()
            self._show("overview", self.world.photograph("overview", *OVERVIEW_SIZE), stamp)

    def _show(self, camera: str, frame: Frame, stamp: Time) -> None:
        if self._cameras[camera].get_subscription_count():
            header, pixels = Header(stamp=stamp, frame_id=f"{camera}_camera"), frame()
            height, width, _ = pixels.shape
            image = Image(header=header, width=width, height=height, encoding="rgb8", step=3 * width)
            # rclpy takes an array as it is, but checks any other sequence byte by byte.
            image.data = array.array("B", pixels.tobytes())
            self._cameras[camera].publish(image)

    def _is_due(self, name: str, period_ns: float) -> bool:
        now_ns = self.world.time_ns
        due_ns = self._due_ns.get(name, now_ns)
        if now_ns >= due_ns:
            self._due_ns[name] = max(due_ns + period_ns, now_ns)
        return now_ns >= due_ns
