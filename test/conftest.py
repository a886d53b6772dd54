"""Keeps every test's ROS traffic on this machine, in a domain of its own."""

import os
import threading

import pytest

from flower_vla_ros.common.environment import isolated_environment
from flower_vla_ros.remote.protocol import TOKEN_VARIABLE

os.environ.update(isolated_environment())
os.environ["ROS_PYTHON_CHECK_FIELDS"] = "1"  # Humble always checks the types of a message's fields.


def pytest_addoption(parser):
    parser.addoption("--soak-minutes", type=float, default=0, help="Of the soak test; by default two rounds of faults.")
    parser.addoption("--simulated-hours", type=float, default=0, help="Of the property test of robots and faults.")


@pytest.fixture
def graph():
    from support.ros import ros_graph

    with ros_graph() as graph:
        yield graph


@pytest.fixture
def release():
    """An event for a test's policy to hang on. It is set at the end, so that no thread outlives its test."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def stand_in_cuda(monkeypatch):
    from support.cuda import stand_in_for_cuda

    stand_in_for_cuda(monkeypatch)


@pytest.fixture(autouse=True)
def _no_token_of_the_user(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)


@pytest.fixture
def echo():
    from support.serving import Echo

    policy = Echo()
    yield policy
    policy.release.set()
