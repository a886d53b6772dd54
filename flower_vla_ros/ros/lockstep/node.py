"""The policy node for a simulator that waits for each command.

Messages on different topics arrive in any order. So nothing reaches the controller until all of a step has arrived,
and then it is handled in one fixed order, which is that of a direct evaluation.
"""

import math
from collections.abc import Callable
from typing import Any

from rclpy.clock import JumpThreshold
from rclpy.duration import Duration
from std_msgs.msg import String

from flower_vla_ros.control.parameters import Parameters
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Policy
from flower_vla_ros.robots.command_topics import stamp_ns
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.ros.inputs import InputTopics, now
from flower_vla_ros.ros.lockstep.messages import DONE_TOPIC, STEP_TOPIC, LockstepReply, LockstepRequest, decode, encode
from flower_vla_ros.ros.node import PolicyNode
from flower_vla_ros.ros.subscriptions import MatchedSubscription
from flower_vla_ros.ros.worker import Answer

_ANY_CHANGE = JumpThreshold(min_forward=Duration(nanoseconds=1), min_backward=Duration(nanoseconds=-1))


class _HeldInputs(InputTopics):
    """Keeps the last message of each sensor until `read_sensors`."""

    def __init__(self, *arguments: Any) -> None:
        self._handlers: dict[MatchedSubscription, Callable[[Any], None]] = {}
        super().__init__(*arguments)

    def add(self, kind: Any, topic: str, handle: Callable[[Any], None], **options: Any) -> MatchedSubscription:
        subscription: MatchedSubscription = super().add(
            kind, topic, lambda message: None if subscription in self.sensors else handle(message), **options
        )
        self._handlers[subscription] = handle
        return subscription

    def read_sensors(self) -> None:
        for sensor in self.sensors:
            try:
                self._handlers[sensor](sensor.last)
            except FlowerError as error:
                self._node.get_logger().warning(str(error), throttle_duration_sec=5)


class LockstepNode(PolicyNode):
    _input_topics = _HeldInputs
    _inputs: _HeldInputs

    def __init__(self, parameters: Parameters, profile: Profile, load: Callable[[], Policy | None]) -> None:
        self._announced: LockstepRequest | None = None
        self._read: LockstepRequest | None = None
        self._done: LockstepReply | None = None
        self._asked = self.predicting = self._running = False
        self._answer: Answer | None = None
        self._stalled_at: LockstepRequest | None = None
        self.error: BaseException | None = None
        """What the last prediction raised."""
        self._delay_ns, self._own_instruction = round(parameters.delay_ms * 1e6), bool(parameters.instruction)
        # Nothing moves during a prediction, so none is too slow.
        patient = parameters.model_copy(update={"use_sim_time": True, "inference_timeout_s": math.inf})
        super().__init__(patient, profile, load)
        self._inputs.add(String, STEP_TOPIC, self._on_step, reliability="reliable")
        self._replies = self.node.create_publisher(String, DONE_TOPIC, 1)
        wake = self.node.create_guard_condition(self._react)
        self._clock_watch = self.node.get_clock().create_jump_callback(
            _ANY_CHANGE, post_callback=lambda _: wake.trigger()
        )

    def close(self) -> None:
        self._clock_watch.unregister()
        super().close()

    def _on_step(self, text: Any) -> None:
        self._announced = decode(LockstepRequest, text)
        if self._announced != self._read:
            return
        # The simulator repeats a step until it has the answer.
        self._reply()
        if not (self._done or self._missing()) and self.controller.inputs.problem(self._announced.time_ns):
            # ~/reset has emptied the buffers, and no new step would come to fill them.
            self.controller.inputs.clear()
            self._inputs.read_sensors()

    def _on_answer(self, answer: Answer) -> None:
        self._answer, self.predicting = answer, False
        self.error = answer.result if isinstance(answer.result, BaseException) else None
        self._react()

    def _tick(self) -> None:
        """Steps take the place of the command timer."""

    def _react(self) -> None:
        if self._announced not in (None, self._read) and not self.predicting and not self._missing():
            self._read_step()
        if self._read and not self._done and not self.predicting:
            self._work_on(self._read)
        self._announce_handover()

    def _missing(self) -> str | None:
        if not (step := self._announced):
            topic = self.node.resolve_topic_name(STEP_TOPIC)
            return f"Nothing comes on {topic}. Start the simulator in lockstep, or drop lockstep:=true."
        stamps = {"/clock": now(self.node).ros_ns} | {one.topic: stamp_ns(one.last) for one in self._inputs.sensors}
        if late := [topic for topic, stamp in stamps.items() if stamp != step.time_ns]:
            return f"The step at {step.time_ns / 1e9:.3f} s lacks {', '.join(late)}. Publish each with the step's time."
        return None

    def _read_step(self) -> None:
        step, last, controller = self._announced, self._read, self.controller
        assert step
        self._read, self._done, self._asked = step, None, False
        if last and (step.episode != last.episode or step.time_ns < last.time_ns):
            controller.reset(now(self.node))
            # The scene's reset has already ended all motion.
            while controller.take_hold():
                pass
            self._deliver()
        if step.instruction != (last.instruction if last else "") and not self._own_instruction:
            controller.set_instruction(step.instruction)
        self._inputs.read_sensors()
        if not last:
            self._watch_graph()
        self._try_autostart()

    def _work_on(self, step: LockstepRequest) -> None:
        """A stop is answered with its hold. From then until a start, the simulation waits."""
        controller = self.controller
        waiting = controller.authority == "stopped" and not self._running
        if waiting:
            self._deliver()
        if waiting or not self._asked:
            self._asked = not waiting
            if (request := controller.request(now(self.node))) and self.worker:
                self.predicting = True
                self.worker.submit(request)
        if waiting or self.predicting:
            return
        if self._answer and self._answer.request.snapshot.stamp_ns + self._delay_ns <= step.time_ns:
            self._deliver()
        command = controller.tick(now(self.node)) or {}
        self._running = controller.authority != "stopped"
        self._done = LockstepReply(
            time_ns=step.time_ns, period_ns=round(controller.profile.period_s * 1e9), command=command
        )
        self._diagnostics.count_tick(step.time_ns if command else None)
        self._reply()

    def _deliver(self) -> None:
        answer, self._answer = self._answer, None
        if answer:
            self._take(answer)

    def _reply(self) -> None:
        if done := self._done:
            if done.command:
                self._send(done.command)
            self._replies.publish(encode(done.model_copy(update={"command": {}}) if self._dry_run else done))

    def _watch_graph(self) -> None:
        self.controller.block("lockstep", None if self._read else self._missing())
        super()._watch_graph()

    def _report(self) -> None:
        if self._read and self._announced == self._stalled_at != self._read and (missing := self._missing()):
            self.node.get_logger().warning(missing, throttle_duration_sec=5)
        self._stalled_at = self._announced
        super()._report()
