"""`flower-vla serve`."""

import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from flower_vla_ros.cli import options


@options.with_parameters(*options.MODEL_OPTIONS)
def command(
    checkpoint: Annotated[str, Option(help="Policy to serve: a Hugging Face id, a folder, a file, or demo.")],
    instruction: Annotated[str, Option(help="Instruction for requests that carry no prompt, such as ALOHA's.")] = "",
    host: Annotated[str, Option(help="Address to listen on. Any but a loopback address needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="Port to listen on. With 0, a free one is chosen.")] = 8000,
    token_file: Annotated[
        Path | None, Option(help="File that holds the token that clients must send. Or set FLOWER_VLA_TOKEN.")
    ] = None,
    tls_cert: Annotated[Path | None, Option(help="PEM certificate with which to serve wss:// and https://.")] = None,
    tls_key: Annotated[Path | None, Option(help="The certificate's key, unless it is in the same file.")] = None,
    allow_origin: Annotated[
        list[str] | None, Option(help="Origin of a web site whose pages may connect. May be repeated.")
    ] = None,
    max_message_mib: Annotated[int, Option(min=1, max=16, help="Size of the largest request, in MiB.")] = 16,
    max_connections: Annotated[int, Option(min=1, help="Number of clients that each replica accepts at once.")] = 128,
    max_queue: Annotated[int, Option(min=1, help="Number of requests that may wait on each replica.")] = 64,
    max_batch: Annotated[int, Option(min=1, max=32, help="Largest number of requests predicted together.")] = 32,
    replicas: Annotated[
        int, Option(min=0, max=1024, help="Number of replicas to run on Ray Serve. With 0, Ray is not used.")
    ] = 0,
    ray_address: Annotated[str, Option(help="Running Ray cluster for the replicas: host:port, or auto.")] = "",
    gpus_per_replica: Annotated[
        float | None, Option(min=0, max=1, help="Share of a GPU for each replica. The default is 1 if Ray has GPUs.")
    ] = None,
    **model_options: Any,
) -> None:
    """Serve a policy over the network.

    The node, openpi's clients and OpenVLA's clients can connect to it. It does not need ROS.
    """
    from flower_vla_ros.serving.server import bind, run_server
    from flower_vla_ros.serving.settings import checked_settings
    from flower_vla_ros.serving.warm_up import load

    settings = checked_settings(
        checkpoint=checkpoint,
        load_options=options.without_unset(model_options),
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
