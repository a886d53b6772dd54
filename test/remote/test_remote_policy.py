"""The client: its deadline, its reconnection, and a stock openpi server."""

import re
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from support.serving import SPEC, Echo, ask, cable, client, frame, metric, serving, stock_server, wait_for

from flower_vla_ros import Observation
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.remote.openpi_spec import read_spec_file
from flower_vla_ros.robots.action_map import ActionMap
from flower_vla_ros.robots.profile import load_profile

MANUAL = Path(__file__).parents[2] / "docs" / "serving.md"
DEADLINE_S = 1.5


def test_a_late_reply_is_never_taken_for_the_next(echo):
    with serving(echo) as url, client(url, deadline_s=DEADLINE_S) as remote:
        with pytest.raises(FlowerError, match="no answer within"):
            ask(remote, "wait")
        wait_for(lambda: metric(url, "flower_connections") == 0)
        echo.release.set()
        assert ask(remote, "go") == 2


@pytest.mark.parametrize("side", [32, 2300], ids=["waiting for the reply", "blocked in sending"])
def test_a_half_open_link_is_noticed_and_replaced(echo, side):
    with serving(echo) as url, cable(url) as (through, cut), client(through, deadline_s=DEADLINE_S) as remote:
        observation = Observation({"primary": np.zeros((side, side, 3), np.uint8)}, "go")
        cut()
        with pytest.raises(FlowerError, match="no answer within"):
            remote.predict(observation)
        assert ask(remote, "again") == 5


def test_a_link_that_died_while_idle_costs_no_request(echo):
    with serving(echo) as url, cable(url) as (through, cut), client(through, deadline_s=DEADLINE_S) as remote:
        cut()
        wait_for(lambda: remote._link._connection.close_code)
        assert ask(remote, "go") == 2


def test_it_reconnects_but_only_to_the_same_kind_of_policy(echo):
    with serving(echo) as url:
        remote, port = client(url).thing, urlsplit(url).port
    with closing(remote):
        with pytest.raises(FlowerError, match="link is down"):
            ask(remote, "go")
        with serving(Echo(SPEC.model_copy(update={"rate_hz": 5})), port=port):
            for _ in range(2):
                with pytest.raises(FlowerError, match="another kind of policy"):
                    ask(remote, "go")
        with serving(echo, port=port):
            assert ask(remote, "go") == 2


def test_a_server_that_accepts_and_says_nothing_meets_the_deadline():
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(FlowerError, match="no answer within"):
        client(f"ws://127.0.0.1:{listener.getsockname()[1]}", deadline_s=0.2)


def test_a_reply_that_lay_in_the_buffer_past_the_deadline_is_dropped(echo, monkeypatch):
    with serving(echo) as url, client(url, deadline_s=30) as remote:
        clock, echo.batches = time.monotonic, []
        suspended = type("Clock", (), {"monotonic": lambda: clock() + 60 * len(echo.batches)})
        monkeypatch.setattr("flower_vla_ros.remote.connection.time", suspended)
        with pytest.raises(FlowerError, match="no answer within"):
            ask(remote, "go")


def test_settings_that_cannot_apply_are_refused(echo):
    with serving(echo) as url:
        for address, options, cause in [
            (url, {"stats": "bridge"}, "flower-vla serve"),
            (url, {"action_space": "joint_single"}, "serves eef_delta"),
            (url, {"ca_file": "ca.pem"}, "not encrypted"),
            (url.replace("//", "//user:secret@"), {}, "token_file"),
            ("ws://:8000", {}, "no server's address"),
        ]:
            with pytest.raises(FlowerError, match=cause):
                client(address, **options)
        with client(url, action_space="eef_delta", device="auto") as remote:
            assert ask(remote, "go") == 2


def test_the_client_imports_neither_torch_nor_the_server(echo):
    program = """
import sys, numpy, flower_vla_ros as f
sys.modules.update(dict.fromkeys(["torch", "transformers", "starlette", "uvicorn", "prometheus_client"]))
seen = f.Observation({"primary": numpy.zeros((48, 64, 3), "uint8")}, "go")
print(f.load_policy(sys.argv[1], deadline_s=90).predict(seen).actions[0, 0])
"""
    with serving(echo) as url:
        assert subprocess.check_output([sys.executable, "-c", program, url], text=True, timeout=90) == "2.0\n"


@pytest.fixture
def spec_file(tmp_path):
    path = tmp_path / "pi0.yaml"
    path.write_text(re.search(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    return path


def aloha_observation():
    images = {role: np.full((48, 64, 3), 200, np.uint8) for role in ("primary", "wrist")}
    images["primary"][:24] = 100
    return Observation(images, "fold", np.arange(14))


def test_the_manuals_spec_file_asks_a_stock_server_as_openpis_aloha_client_does(spec_file):
    requests = []

    def answer(message):
        requests.append(message)
        return {"actions": np.tile(message["state"], (60, 1))}

    with stock_server(answer) as url:
        with pytest.raises(FlowerError, match="set spec_file"):
            client(url)
        with client(url, spec_file=spec_file) as remote:
            np.testing.assert_array_equal(remote.predict(aloha_observation()).actions, [np.arange(14)] * 50)
    (message,) = requests
    assert (set(message), message["prompt"]) == ({"images", "state", "prompt"}, "fold")
    assert set(message["images"]) == {"cam_high", "cam_right_wrist"}
    high = message["images"]["cam_high"]
    assert (high.shape, high.dtype) == ((3, 224, 224), np.uint8)
    assert high[0, [27, 28, 195, 196], 100].tolist() == [0, 100, 200, 0]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda message: message["observation/image"], "KeyError: 'observation/image'"),
        (lambda _: {"actions": np.zeros((50, 32))}, r"shape \(50, 32\)"),
        (lambda _: {"actions": np.zeros((10, 14))}, "50 or more rows"),
        (lambda _: {}, "no array"),
    ],
)
def test_a_stock_server_with_another_policy_is_an_error(spec_file, answer, cause):
    refusal = pytest.raises(FlowerError, match=cause)
    with stock_server(answer) as url, client(url, spec_file=spec_file) as remote, refusal:
        remote.predict(aloha_observation())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("primary: images", "top: images", "one key for each"),
        ("state: all", "state: [0, 1]", "14 places"),
        ("cam_right_wrist", "cam_high", "used twice"),
        ("channels_first: true", "", "channels_first is missing"),
    ],
)
def test_a_faulty_spec_file_is_named(spec_file, old, new, cause):
    spec_file.write_text(spec_file.read_text().replace(old, new))
    with stock_server(dict) as url, pytest.raises(FlowerError, match=f"pi0.yaml.*{cause}"):
        client(url, spec_file=spec_file)


def test_a_stock_servers_frames_can_be_turned_and_stretched(spec_file):
    spec_file.write_text(spec_file.read_text() + "turn_180: true\npad: false\n")
    with stock_server(dict) as url, client(url, spec_file=spec_file) as remote:
        np.testing.assert_array_equal(remote.model_view(frame(0, 224, 224)), frame(0, 224, 224)[::-1, ::-1])
        assert remote.model_view(np.full((48, 64, 3), 9, np.uint8)).min() == 9


def test_the_manuals_spec_file_fits_the_aloha_profile(spec_file):
    assert len(ActionMap(load_profile("mobile_aloha"), read_spec_file(spec_file).spec).channels) == 14
