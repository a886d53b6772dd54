"""Connects the topics that a profile names to a controller."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from geometry_msgs.msg import PoseStamped
from rclpy.node import Node
from sensor_msgs.msg import CompressedImage, Image, JointState, Joy
from std_msgs.msg import Bool, String

from flower_vla_ros.control.supervisor import Now, Supervisor
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.command_topics import Stream, TeleopStream, named_positions, stamp_ns
from flower_vla_ros.robots.image_decoding import check_image, decode_image
from flower_vla_ros.robots.pose import Pose
from flower_vla_ros.robots.schema import Button, JointStates
from flower_vla_ros.ros.subscriptions import MatchedSubscription, interface


def now(node: Node) -> Now:
    return Now(node.get_clock().now().nanoseconds, time.monotonic_ns())


def _readable_type(stream: TeleopStream) -> Any:
    """A wrong field would otherwise end the node just when a person first reaches for the device."""
    kind = interface(stream.ros_type)
    try:
        stream.read(kind())
    except (AttributeError, TypeError, ValueError) as error:
        raise FlowerError(
            f"Cannot read {stream.topic} by its `fields`: {error}. It has {kind.get_fields_and_field_types()}."
        ) from None
    return kind


class InputTopics:
    def __init__(self, node: Node, controller: Supervisor, after_message: Callable[[], None] = lambda: None) -> None:
        self._node, self._controller, self._after_message = node, controller, after_message
        self._takeover_pressed, self._clock_ran = True, False
        profile, safety = controller.profile, controller.profile.safety
        self.subscriptions: list[MatchedSubscription] = []

        self.cameras = {}
        for role in controller.inputs.cameras:
            camera = profile.cameras[role]
            kind = CompressedImage if camera.is_compressed else Image
            self.cameras[role] = self.add(
                kind, camera.topic, partial(self._image, role), reliability=camera.reliability
            )
        self.sensors = list(self.cameras.values())
        self.sensors += [self.add(JointState, s.topic, partial(self._joints, s)) for s in profile.joint_states]
        if profile.end_effector and profile.end_effector.pose_topic:
            stream = Stream(type="PoseStamped", topic=profile.end_effector.pose_topic)
            self.sensors.append(self.add(PoseStamped, stream.topic, partial(self._pose, stream)))
        if not profile.urdf:
            self.add(String, profile.description_topic, lambda text: controller.describe(text.data), latched=True)
        for teleop in profile.teleop.inputs:
            self.add(_readable_type(teleop), teleop.topic, partial(self._teleop, teleop))
        self._button(profile.teleop.button, self._takeover)
        self._button(safety.dead_man, lambda held: controller.on_dead_man(bool(held), now(node)))
        self._emergency = self._button(safety.emergency_stop, controller.on_emergency_stop, latched=True)

    def add(self, kind: Any, topic: str, handle: Callable[[Any], None], **options: Any) -> MatchedSubscription:
        def receive(message: Any) -> None:
            try:
                handle(message)
            except FlowerError as error:
                self._node.get_logger().warning(str(error), throttle_duration_sec=5)
            self._after_message()

        self.subscriptions.append(MatchedSubscription(self._node, kind, topic, receive, **options))
        return self.subscriptions[-1]

    def watch_graph(self) -> None:
        had_emergency_stop = self._emergency and self._emergency.publishers
        for subscription in self.subscriptions:
            subscription.match()
        for role, subscription in self.cameras.items():
            if mismatch := subscription.mismatch():
                self._controller.inputs.cameras[role].reject(mismatch)
        if had_emergency_stop and self._emergency and not self._emergency.publishers:
            self._controller.on_emergency_stop(None)
        # Once it has run, a clock at zero is a rewind.
        self._clock_ran = self._clock_ran or self._node.get_clock().now().nanoseconds > 0
        silent = "use_sim_time is set, but /clock is silent or still at 0. Run the simulator, or drop use_sim_time."
        self._controller.block("clock", None if self._clock_ran else silent)

    def _now_ns(self) -> int:
        moment = now(self._node)
        self._controller.sync_clock(moment)
        return moment.ros_ns

    def _image(self, role: str, message: Any) -> None:
        camera, timeline = self._controller.profile.cameras[role], self._controller.inputs.cameras[role]
        try:
            check_image(message, camera)
        except FlowerError as error:
            timeline.reject(str(error))
            raise
        timeline.add(partial(decode_image, message, camera), stamp_ns(message), self._now_ns())

    def _joints(self, source: JointStates, message: Any) -> None:
        positions = named_positions(source.topic, source.prefix, message.name, message.position)
        self._controller.on_joints(positions, stamp_ns(message), now(self._node))

    def _pose(self, stream: Stream, message: Any) -> None:
        effector, timeline = self._controller.profile.end_effector, self._controller.inputs.pose
        if effector and message.header.frame_id not in ("", effector.frame):
            timeline.reject(
                f"{stream.topic} is in the frame {message.header.frame_id!r}, but end_effector.frame is "
                f"{effector.frame!r}. Make them the same."
            )
        else:
            timeline.add(Pose.from_values(stream.read(message)), stamp_ns(message), self._now_ns())

    def _teleop(self, stream: TeleopStream, message: Any) -> None:
        effector = self._controller.profile.end_effector
        frame = message.header.frame_id if stream.type in ("PoseStamped", "TwistStamped") else ""
        if effector and stream.drives != "base" and frame not in ("", effector.frame):
            raise FlowerError(
                f"{stream.topic} is in the frame {frame!r}, and is ignored. Send it in {effector.frame!r}."
            )
        self._controller.on_teleop(stream, stream.read(message), now(self._node))

    def _takeover(self, pressed: bool | None) -> None:
        was_pressed, self._takeover_pressed = self._takeover_pressed, bool(pressed)
        if pressed and not was_pressed:
            self._controller.take_over(now(self._node))
        elif pressed:
            # Some buttons never send a release. Others repeat while held, which must not end a stop.
            self._controller.on_push(now(self._node))

    def _button(
        self, button: Button | None, handle: Callable[[bool | None], None], **options: Any
    ) -> MatchedSubscription | None:
        def from_joy(message: Any) -> None:
            assert button
            assert button.index is not None
            if button.index >= len(message.buttons):
                handle(None)
                raise FlowerError(f"{button.topic} has {len(message.buttons)} buttons, so no index {button.index}.")
            handle(bool(message.buttons[button.index]))

        if button is None:
            return None
        if button.index is None:
            return self.add(Bool, button.topic, lambda message: handle(message.data), **options)
        return self.add(Joy, button.topic, from_joy, **options)
