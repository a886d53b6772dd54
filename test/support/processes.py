import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

TEST = Path(__file__).parents[1]


@contextmanager
def started(*command, **options):
    """A process in a group of its own, all of which ends with the block."""
    paths = os.pathsep.join(filter(None, [str(TEST), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths}
    with subprocess.Popen(list(map(str, command)), env=environment, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(10)
                os.killpg(process.pid, signal.SIGKILL)


def module(name, *arguments, **options):
    return started(sys.executable, "-m", name, *arguments, **options)
