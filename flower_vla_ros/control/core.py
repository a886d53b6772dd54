"""The part of a running node that outlives both its connection to ROS and its policy."""

from collections.abc import Callable
from concurrent.futures import Future

from flower_vla_ros.control.parameters import Parameters
from flower_vla_ros.control.supervisor import Supervisor
from flower_vla_ros.control.worker import Worker
from flower_vla_ros.policy import Policy
from flower_vla_ros.robots.profile import Profile


class Core:
    """A supervisor and its worker thread, set up from the node's parameters."""

    def __init__(self, parameters: Parameters, profile: Profile) -> None:
        if parameters.lockstep:
            parameters = parameters.model_copy(update={"use_sim_time": True})
        self.parameters = parameters
        self.worker = Worker([role for role, camera in profile.cameras.items() if camera.is_compressed])
        self.supervisor = Supervisor(
            profile,
            parameters,
            self.worker,
            autostart=parameters.autostart,
            dry_run=parameters.dry_run,
            simulated=bool(parameters.sim or parameters.use_sim_time),
            simulated_delay_s=parameters.delay_ms / 1e3 if parameters.lockstep else None,
        )
        self.supervisor.set_instruction(parameters.instruction)

    def load(self, checkpoint: str, load: Callable[[], Policy | None]) -> None:
        """Calls `load` on the worker, and then uses the policy that it returns. The robot must be stopped."""
        result: Future[Policy | None] = Future()
        self.supervisor.await_policy(checkpoint, result)
        self.worker.load(load, result)

    def close(self) -> None:
        self.worker.close()
