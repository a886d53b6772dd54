"""The policy node."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from rclpy.context import Context
from std_msgs.msg import String
from std_srvs.srv import Trigger

from flower_vla_ros.control.parameters import NODE_NAME, Parameters
from flower_vla_ros.control.supervisor import Now, Supervisor
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import ActionChunk, Policy
from flower_vla_ros.robots.channels import Values
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.ros.diagnostics import Diagnostics
from flower_vla_ros.ros.inputs import InputTopics, now
from flower_vla_ros.ros.logs import LogForwarder
from flower_vla_ros.ros.outputs import CommandOutputs
from flower_vla_ros.ros.parameters import declare_parameters, new_node
from flower_vla_ros.ros.runtime import LATCHED, STEADY, report_publisher
from flower_vla_ros.ros.visualization import Displays
from flower_vla_ros.ros.worker import Answer, Worker

_WATCH_PERIOD_S = 0.05
_GRAPH_PERIOD_S = 0.2
_PATIENCE_S = 3
_SIMULATOR_START_S = 20
_SHUT_DOWN = "The node has shut down."


class PolicyNode:
    _input_topics: type[InputTopics] = InputTopics

    def __init__(
        self,
        parameters: Parameters,
        profile: Profile,
        load: Callable[[], Policy | None],
        context: Context | None = None,
    ) -> None:
        self.node = node = new_node(NODE_NAME, parameters, context)
        self._closed = False
        declare_parameters(node, parameters)
        self._texts = {
            name: report_publisher(node, String, f"~/{name}", LATCHED)
            for name in ("status", "authority", "active_instruction")
        }
        self._said: dict[str, str] = {}
        self._say("status", f"stopped: Loading {parameters.checkpoint or 'the profile'}.")

        self._logs = LogForwarder(node.get_logger())
        policy = load()
        spec = policy.spec if policy else None
        simulated = bool(parameters.sim or parameters.use_sim_time)
        self.controller = controller = Supervisor(profile, spec, parameters, simulated=simulated)
        controller.set_instruction(parameters.instruction)
        self._autostart, self._dry_run = parameters.autostart, parameters.dry_run
        self._quiet_until_s = time.monotonic() + (_SIMULATOR_START_S if parameters.sim else _PATIENCE_S)
        self._outputs = CommandOutputs(node, profile, profile.outputs_for(controller.channels), dry_run=self._dry_run)
        self._inputs = self._input_topics(node, controller, self._react)
        self._instructions = self._inputs.add(
            String, "~/instruction", lambda text: controller.set_instruction(text.data), latched=True
        )
        self._diagnostics = Diagnostics(node, controller, self._inputs.sensors)
        self.worker: Worker | None = None
        if policy:
            self._displays = Displays(node, policy, controller)
            compressed = any(profile.cameras[role].is_compressed for role in policy.spec.cameras)
            self.worker = Worker(node, policy, self._on_answer, self._displays.show_inputs, compressed=compressed)

        services = {
            "start": controller.start,
            "stop": self._stop,
            "reset": controller.reset,
            "takeover": controller.take_over,
        }
        for name, action in services.items():
            node.create_service(Trigger, f"~/{name}", partial(self._serve, action))
        node.create_timer(profile.period_s, self._tick)
        node.create_timer(_WATCH_PERIOD_S, self._watch, clock=STEADY)
        node.create_timer(_GRAPH_PERIOD_S, self._watch_graph, clock=STEADY)
        node.create_timer(1.0, self._report, clock=STEADY)
        self._watch_graph()

    @property
    def is_working(self) -> bool:
        """After `close`, whether a prediction is still running."""
        return bool(self.worker and self.worker.alive)

    def succeed(self, closed: "PolicyNode", reason: str) -> None:
        """Before the first spin, takes the place of another node, as if that had only been stopped."""
        self._instructions.skip_kept_by(closed._instructions)
        self.controller.succeed(closed.controller, reason)

    def hold(self, reason: str) -> None:
        """Stops the robot with no spin, and gives the hold time to arrive."""
        self.controller.stop(reason)
        while hold := self.controller.take_hold():
            self._send(hold)
            time.sleep(0.03)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self.hold(_SHUT_DOWN)
        self.controller.block("shutdown", _SHUT_DOWN)
        self._announce(now(self.node))
        if self.worker:
            self.worker.close()
        self.node.get_logger().info(self._diagnostics.summary())
        self._outputs.close()
        self._logs.restore()
        self.node.destroy_node()

    def _stop(self, _: Now) -> None:
        self.controller.stop("~/stop was called.")

    def _serve(self, action: Callable[[Now], None], _: Any, response: Any) -> Any:
        try:
            self._watch_graph()
            action(now(self.node))
        except FlowerError as error:
            response.success, response.message = False, str(error)
        else:
            self._react()
            response.success, response.message = True, self.controller.status(now(self.node))
        return response

    def _tick(self) -> None:
        moment = now(self.node)
        if command := self.controller.tick(moment):
            self._send(command)
        self._diagnostics.count_tick(moment.ros_ns if command else None)

    def _send(self, command: Values) -> None:
        self._outputs.send(command, stopped=self.controller.authority == "stopped")

    def _react(self) -> None:
        """Whatever has just happened may call for a hold or a prediction; neither waits for a timer."""
        moment = now(self.node)
        request = self.controller.request(moment)
        if hold := self.controller.take_hold(new_only=True):
            self._send(hold)
        if request and self.worker:
            self.worker.submit(request)
        self._announce_handover()

    def _announce_handover(self) -> None:
        if self._said.get("authority") != self.controller.authority:
            self._announce(now(self.node))

    def _on_answer(self, answer: Answer) -> None:
        self._take(answer)
        self._react()

    def _take(self, answer: Answer) -> None:
        moment, stamp_ns = now(self.node), answer.request.snapshot.stamp_ns
        scheduler = self.controller.scheduler
        late_before = scheduler and scheduler.late_chunks
        adopted = self.controller.deliver(answer.request, answer.result, moment)
        if isinstance(answer.result, ActionChunk):
            self._displays.show_chunk(answer.result, stamp_ns)
            self._diagnostics.count_chunk(answer.seconds, moment.ros_ns - stamp_ns)
        if adopted:
            self._displays.show_plan(stamp_ns)
        elif scheduler and scheduler.late_chunks != late_before:
            self.node.get_logger().warning(f"Dropped a chunk that came {(moment.ros_ns - stamp_ns) / 1e9:.2f} s late.")

    def _watch(self) -> None:
        if self.worker:
            self.worker.deliver()
        if self.worker and not self.worker.alive:
            self.controller.block("worker", "The inference worker has died. Restart the node.", policy_only=True)
        self._try_autostart()
        self._react()
        self._announce(now(self.node))

    def _try_autostart(self) -> None:
        self._autostart = self._autostart and not self.controller.was_stopped
        if self._autostart:
            with suppress(FlowerError):
                self.controller.start(now(self.node))

    def _watch_graph(self) -> None:
        self._inputs.watch_graph()
        self.controller.block("outputs", self._outputs.problem())

    def _report(self) -> None:
        self._diagnostics.publish()
        status = self._said["status"]
        self._texts["status"].publish(String(data=status))
        settled = not self._autostart or time.monotonic() > self._quiet_until_s
        if settled and self.controller.authority == "stopped" and status != self._said.get("log"):
            self._said["log"] = status
            self.node.get_logger().info(status, throttle_duration_sec=5)

    def _announce(self, moment: Now) -> None:
        authority, before = self.controller.authority, self._said.get("authority", "stopped")
        status = self.controller.status(moment) + (" This is a dry run: nothing is sent." if self._dry_run else "")
        self._say("status", status)
        self._say("active_instruction", self.controller.instruction)
        if self._say("authority", authority) and not (self._autostart and authority == "stopped"):
            self._said["log"] = status
            self.node.get_logger().info(status)
            if authority != "stopped":
                self._autostart = False
                if before == "stopped":
                    self._outputs.forget_goals(self.controller.measured().commands)

    def _say(self, topic: str, text: str) -> bool:
        """Publishes `text` if it is news."""
        if news := self._said.get(topic) != text:
            self._said[topic] = text
            self._texts[topic].publish(String(data=text))
        return news
