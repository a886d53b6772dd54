"""`flower-vla serve`."""

import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from flower_vla_ros.cli import options


def command(
    checkpoint: Annotated[str, Option(help="A hub id, a folder, a file, or demo.")],
    preset: options.Preset = "",
    stats: options.Stats = "",
    action_space: options.ActionSpace = "",
    device: options.Device = "",
    dtype: options.Dtype = "",
    instruction: Annotated[str, Option(help="For requests that have no prompt, such as ALOHA's.")] = "",
    host: Annotated[str, Option(help="The address to listen on. Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    token_file: Annotated[Path | None, Option(help="Holds the token; or set FLOWER_VLA_TOKEN.")] = None,
    tls_cert: Annotated[Path | None, Option(help="A PEM certificate, for wss:// and https://.")] = None,
    tls_key: Annotated[Path | None, Option(help="Its key, unless that is in the same file.")] = None,
    allow_origin: Annotated[list[str] | None, Option(help="A site whose pages may connect; may be repeated.")] = None,
    max_message_mib: Annotated[int, Option(min=1, max=16, help="The largest request.")] = 16,
    max_connections: Annotated[int, Option(min=1, help="Clients at once, on each replica.")] = 128,
    max_queue: Annotated[int, Option(min=1, help="Requests that may wait, on each replica.")] = 64,
    max_batch: Annotated[int, Option(min=1, max=32, help="Requests that are predicted together.")] = 32,
    replicas: Annotated[int, Option(min=0, max=1024, help="Run this many on Ray Serve; 0 needs no Ray.")] = 0,
    ray_address: Annotated[str, Option(help="A running Ray cluster to put them on: host:port, or auto.")] = "",
    gpus_per_replica: Annotated[float | None, Option(min=0, max=1, help="By default 1, if Ray has GPUs.")] = None,
) -> None:
    """Serve a policy to the node, and to openpi's and OpenVLA's clients. Needs no ROS."""
    from flower_vla_ros.serving.server import bind, run_server
    from flower_vla_ros.serving.settings import checked_settings
    from flower_vla_ros.serving.warm_up import load

    model = {"preset": preset, "stats": stats, "action_space": action_space, "device": device, "dtype": dtype}
    settings = checked_settings(
        checkpoint=checkpoint,
        load_options={name: value for name, value in model.items() if value},
        instruction=instruction or None,
        host=host,
        port=port,
        token_file=token_file,
        tls_cert=tls_cert,
        tls_key=tls_key,
        origins=[origin.rstrip("/") for origin in allow_origin or ()],
        max_message_bytes=max_message_mib << 20,
        max_connections=max_connections,
        max_queue=max_queue,
        max_batch=max_batch,
    )

    def announce(url: str) -> None:
        print(f"Serving {checkpoint} on {url}", flush=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        if replicas or ray_address or gpus_per_replica is not None:
            from flower_vla_ros.serving.ray_serve import fleet

            with fleet(settings, replicas or 1, ray_address or None, gpus_per_replica) as url:
                # Ray has put in a handler of its own, which would leave the replicas of a cluster running.
                signal.signal(signal.SIGTERM, signal.default_int_handler)
                announce(url)
                threading.Event().wait()
        else:
            with bind(settings) as listener:
                run_server(load(settings), settings, listener, announce)
