import pytest
from support.serving import Echo

from flower_vla_ros.serving.protocol import TOKEN_VARIABLE


@pytest.fixture(autouse=True)
def _no_token_of_the_user(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)


@pytest.fixture
def echo():
    policy = Echo()
    yield policy
    policy.release.set()
