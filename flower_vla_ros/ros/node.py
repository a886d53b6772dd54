"""The policy node, which connects a `Core` to topics, services and timers."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.context import Context
from std_msgs.msg import String
from std_srvs.srv import Trigger

from flower_vla_ros.control.causes import SHUT_DOWN, StopCause
from flower_vla_ros.control.clock import Now
from flower_vla_ros.control.core import Core
from flower_vla_ros.control.parameters import NODE_NAME
from flower_vla_ros.control.scheduler import Request
from flower_vla_ros.control.state import Braking
from flower_vla_ros.control.status import describe_status
from flower_vla_ros.control.supervisor import Step
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import ActionChunk, Policy
from flower_vla_ros.robots.channels import Values
from flower_vla_ros.ros.diagnostics import Diagnostics
from flower_vla_ros.ros.inputs import InputTopics
from flower_vla_ros.ros.logs import LogForwarder
from flower_vla_ros.ros.outputs import CommandOutputs
from flower_vla_ros.ros.parameters import declare_parameters, new_node
from flower_vla_ros.ros.runtime import STEADY, now
from flower_vla_ros.ros.status import StatusTopics
from flower_vla_ros.ros.stop_replies import StopReplies
from flower_vla_ros.ros.visualization import Visualization

_WATCH_PERIOD_S = 0.05
_GRAPH_PERIOD_S = 0.2
_HOLD_SPACING_S = 0.03


class PolicyNode:
    """It keeps no state of the run, so it can be closed and replaced while the core lives on."""

    _input_topics: type[InputTopics] = InputTopics

    def __init__(self, core: Core, context: Context | None = None) -> None:
        self._core, self._closed, self._policy_version = core, False, 0
        self.supervisor = supervisor = core.supervisor
        self.node = node = new_node(NODE_NAME, core.parameters, context)
        declare_parameters(node, core.parameters)
        services: dict[str, Callable[[Now], None]] = {
            "start": supervisor.start,
            "reset": supervisor.reset,
            "takeover": supervisor.take_over,
        }
        for name, action in services.items():
            node.create_service(Trigger, f"~/{name}", partial(self._serve, action))
        # In the default group, a callback that waits would keep the timers from running.
        node.create_service(Trigger, "~/stop", self._serve_stop, callback_group=ReentrantCallbackGroup())
        self._stop_replies = StopReplies()

        self._status = StatusTopics(node, supervisor, core.parameters)
        self._outputs = CommandOutputs(node, supervisor, self._on_event, dry_run=core.parameters.dry_run)
        self._inputs = self._input_topics(node, supervisor, self._on_event)
        self._instructions = self._inputs.add(
            String, "~/instruction", lambda text: supervisor.set_instruction(text.data), latched=True
        )
        self._diagnostics = Diagnostics(node, supervisor, self._inputs)
        self._visualization = Visualization(node, supervisor)
        self._wake = node.create_guard_condition(self._on_event)
        node.create_timer(
            supervisor.profile.period_s, self._on_tick, clock=None if core.parameters.use_sim_time else STEADY
        )
        node.create_timer(_WATCH_PERIOD_S, self._watch, clock=STEADY)
        node.create_timer(_GRAPH_PERIOD_S, self._watch_graph, clock=STEADY)
        node.create_timer(1.0, self._report, clock=STEADY)

        supervisor.connect()
        self._watch_graph()
        self._status.publish()
        core.worker.set_listener(self._on_worker_done)
        self._logs = LogForwarder(node.get_logger())

    def ignore_old_instructions(self, earlier: "PolicyNode") -> None:
        """Ignores latched instructions that `earlier` has already received. Call it before the first spin."""
        self._instructions.ignore_latched_from(earlier._instructions)

    def hold(self, cause: StopCause) -> None:
        """Stops the robot while the node is not being spun, and gives the hold time to arrive."""
        self.supervisor.stop(cause)
        for command in self.supervisor.remaining_braking():
            self._send(command)
            time.sleep(self.supervisor.profile.period_s)
        self._send_holds()

    def close(self, cause: StopCause = SHUT_DOWN) -> None:
        """Holds the robot, and destroys the ROS node."""
        if self._closed:
            return
        self._closed = True
        self.hold(cause)
        self.supervisor.disconnect(cause)
        self._status.publish()
        self._core.worker.set_listener(None)
        if self._policy_version:
            self.node.get_logger().info(self._diagnostics.summary())
        self._logs.restore()
        self._outputs.close()
        self.node.destroy_node()

    def _on_event(self) -> None:
        """Any message or answer may call for a hold or a prediction, and neither waits for a timer."""
        self._step_and_send(tick=False)

    def _on_tick(self) -> None:
        self._step_and_send(tick=True)

    def _step_and_send(self, *, tick: bool) -> None:
        moment = now(self.node)
        step = self._step(moment, tick=tick)
        if step.command:
            self._send(step.command, moment)
        if tick:
            self._diagnostics.count_tick(moment.ros_ns if step.command else None)
        self._show(step, moment)
        self._status.publish_handover()
        if step.answer:
            self._on_event()  # The worker is free again, and the next prediction may be due already.

    def _step(self, moment: Now, *, tick: bool) -> Step:
        self._follow_policy()
        self._outputs.before_step(tick=tick)
        step = self.supervisor.step(moment, tick=tick)
        if step.started_from:
            self._outputs.forget_goals(step.started_from)
        self._follow_policy()
        return step

    def _send(self, command: Values, moment: Now | None = None) -> None:
        self._outputs.send(command, moment)
        self._stop_replies.note_command()

    def _send_holds(self) -> None:
        for hold in self.supervisor.remaining_holds():
            self._send(hold)
            time.sleep(_HOLD_SPACING_S)

    def _show(self, step: Step, moment: Now) -> None:
        if not (step.answer and isinstance(step.answer.result, ActionChunk)):
            return
        stamp_ns = step.answer.request.snapshot.stamp_ns
        self._visualization.show_chunk(step.answer.result, stamp_ns)
        self._diagnostics.count_chunk(step.answer.seconds, moment.ros_ns - stamp_ns)
        if step.verdict == "adopted":
            self._visualization.show_plan(stamp_ns)
        elif step.verdict == "late":
            delay_s = (moment.ros_ns - stamp_ns) / 1e9
            self.node.get_logger().warning(f"Dropped a chunk that arrived {delay_s:.2f} s after its camera frames.")

    def _serve(self, action: Callable[[Now], None], _: Any, response: Any) -> Any:
        self._watch_graph()
        try:
            action(now(self.node))
        except FlowerError as error:
            response.success, response.message = False, str(error)
        else:
            self._on_event()
            response.success, response.message = True, describe_status(self.supervisor, now(self.node))
        return response

    async def _serve_stop(self, request: Any, response: Any) -> Any:
        """Replies after the last command, so that the caller can hand the robot to another controller."""
        self._serve(lambda _: self.supervisor.stop(), request, response)
        if self._is_stopping():
            await self._stop_replies.wait()
        return response

    def _is_stopping(self) -> bool:
        return isinstance(self.supervisor.state, Braking)

    def _on_worker_done(self, policy: Policy | None, request: Request | None) -> None:
        """Runs on the worker's thread."""
        self._wake.trigger()
        if policy and request:
            self._visualization.show_inputs(policy, request)

    def _follow_policy(self) -> None:
        """Checks the graph at once if the policy has changed, so that none starts before its outputs are checked."""
        if self._policy_version != self.supervisor.policy_version:
            self._watch_graph()

    def _watch_graph(self) -> None:
        supervisor = self.supervisor
        if self._policy_version != supervisor.policy_version:
            self._inputs.select_cameras()
            self._outputs.select(supervisor.channels)
            self._visualization.select_cameras()
            self._policy_version = supervisor.policy_version
        self._inputs.watch_graph()
        self._outputs.watch_graph(self._inputs.sensors)

    def _watch(self) -> None:
        """Keeps supervising while ROS time stands still, and makes up for a wake-up that the middleware has lost."""
        self._on_event()
        self._status.publish()
        if not self._is_stopping():
            self._stop_replies.release()
        elif self._stop_replies.overdue:
            self._send_holds()
            self._stop_replies.release()

    def _report(self) -> None:
        self._diagnostics.publish()
        self._status.repeat()
