"""Hosts the application on Ray Serve, which places, watches and replaces its replicas."""

import os
import secrets
import site
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.serving.app import build_app
from flower_vla_ros.serving.server import bind
from flower_vla_ros.serving.settings import ServerSettings
from flower_vla_ros.serving.warm_up import load

APPLICATION = "flower_vla"
_SPARE_REQUESTS = 16
"""Ray counts a websocket as a request. These leave room for health checks, and for a quick refusal."""
_ROUND_ROBIN = "ray.serve.experimental.round_robin_router.RoundRobinRouter"
"""The default router can send a whole burst to one replica, and a websocket then stays there."""
_QUIET = {"enable_access_log": False, "log_level": "WARNING"}


class Replica:
    def __init__(self, settings: ServerSettings) -> None:
        _narrow_internal_port()
        self._app = build_app(load(settings), settings)

    def __serve_build_asgi_app__(self) -> Any:
        return self._app


def _narrow_internal_port() -> None:
    """Ray is about to open the replica's gRPC port on every interface, and has no setting for that."""
    import ray
    from ray._common.network_utils import build_address
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    own = build_address(ray.util.get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, own)


@contextmanager
def fleet(
    settings: ServerSettings, replicas: int, address: str | None = None, gpus: float | None = None
) -> Iterator[str]:
    """Starts the replicas, and yields the URL once all of them answer.

    Without a cluster's `address`, Ray is started on this machine's loopback interface.
    """
    with ExitStack() as stack:
        with bind(settings) as listener:
            port = listener.getsockname()[1]
        settings = _with_absolute_paths(settings)
        stack.enter_context(_environment({"RAY_USAGE_STATS_ENABLED": "0"}))
        if address:
            _join(address, stack)
        else:
            _start(replicas, stack)

        import ray
        from ray import serve

        if serve.status().proxies:
            raise FlowerError(
                f"Ray Serve already runs at {address}, and would ignore --host, --port and --tls-cert. "
                "End it with `serve shutdown`, or use another cluster."
            )
        resources = ray.cluster_resources()
        if gpus is None:
            gpus = 1 if resources.get("GPU") and settings.load_options.get("device") != "cpu" else 0
        if not address and gpus * replicas > resources.get("GPU", 0):
            raise FlowerError(
                f"{replicas} replicas need {gpus * replicas:g} GPUs, and this machine has {resources.get('GPU', 0):g}. "
                "Lower --replicas or --gpus-per-replica."
            )
        tls = {"ssl_certfile": settings.tls_cert, "ssl_keyfile": settings.tls_key or settings.tls_cert}
        http = {name: str(path) for name, path in tls.items() if path} | {"host": settings.host, "port": port}
        stack.callback(serve.shutdown)
        serve.start(http_options=http, logging_config=_QUIET)
        # Ray gives torch as many threads as a replica has CPUs.
        local = {"num_cpus": int(resources["CPU"]) // replicas, "runtime_env": {"env_vars": {"HOME": str(Path.home())}}}
        deployment = serve.deployment(
            serve.ingress()(Replica),
            num_replicas=replicas,
            max_ongoing_requests=settings.max_connections + _SPARE_REQUESTS,
            max_queued_requests=_SPARE_REQUESTS + settings.max_connections,
            request_router_config={"request_router_class": _ROUND_ROBIN},
            max_constructor_retry_count=1,
            graceful_shutdown_wait_loop_s=0.2,
            graceful_shutdown_timeout_s=2,
            health_check_period_s=2,
            logging_config=_QUIET,
            ray_actor_options={"num_gpus": gpus, **({} if address else local)},
        )
        try:
            serve.run(deployment.bind(settings), name=APPLICATION)
        except RuntimeError as error:
            statuses = serve.status().applications[APPLICATION].deployments.values()
            traceback = next((status.message for status in statuses), "") or str(error)
            cause = traceback.strip().rpartition("\n")[2].removeprefix("flower_vla_ros.errors.FlowerError: ")
            raise FlowerError(f"A replica could not start: {cause}") from None
        yield settings.url(port)


def _with_absolute_paths(settings: ServerSettings) -> ServerSettings:
    """Makes the settings' paths absolute, because replicas and proxies have another working directory."""
    changes: dict[str, Any] = {
        name: path.absolute() for name in ("tls_cert", "tls_key") if (path := getattr(settings, name))
    }
    if settings.checkpoint != "demo" and (path := Path(settings.checkpoint).expanduser()).exists():
        changes["checkpoint"] = str(path.absolute())
    if (path := Path(settings.load_options.get("stats", "")).expanduser()).is_file():
        changes["load_options"] = settings.load_options | {"stats": str(path.absolute())}
    return settings.model_copy(update=changes)


def _join(address: str, stack: ExitStack) -> None:
    import ray

    if address == "local":
        raise FlowerError("--ray-address is 'local'. Leave it out to start Ray on this machine.")
    try:
        ray.init(address)
    except (ConnectionError, ValueError) as error:
        raise FlowerError(f"Cannot join the Ray cluster at {address}: {error}") from None
    stack.callback(ray.shutdown)


def _start(replicas: int, stack: ExitStack) -> None:
    private = {
        # Despite its name, this keeps Ray's ports on loopback on Linux too, and stops it from looking for its own
        # address along the route to a public name server. Ray reads it on import.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Whoever reaches those ports can run code.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Robots wait for the replicas, which would otherwise yield to every other process.
        "RAY_worker_niceness": "0",
        # After the default of 0.1 s, a busy replica would be passed over for the whole life of a connection.
        "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
    }
    stack.enter_context(_environment(private))
    import ray

    if ray._private.ray_constants.ENABLE_RAY_CLUSTER:
        raise FlowerError("Ray was imported too early to be kept on loopback. Start the fleet before importing it.")
    # Even with usage statistics off, Ray asks three clouds' metadata services where it runs, if it finds that
    # ~/ray_bootstrap_config.yaml does not exist. Any other failure to read that file skips the question. So its own
    # processes get a home that is no folder, and the replicas get the user's back.
    with _environment({"HOME": os.devnull, "PYTHONUSERBASE": site.getuserbase()}):
        ray.init(
            "local",
            num_cpus=max(len(os.sched_getaffinity(0)), replicas),
            resources={"TPU": 0},  # It would ask Google's metadata service about any that it found.
            object_store_memory=256 << 20,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
        )
    stack.callback(ray.shutdown)


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
