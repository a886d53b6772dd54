"""The authors' containers, configs, presets and statistics, and what is refused."""

import collections
import functools
import hashlib
import json
import os
import shutil
import sys
import threading
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import numpy as np
import pytest
import torch
import yaml
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file, save_file
from support.checkpoints import open_checkpoint
from support.reference_cases import LAYOUTS, SHARED, TWIN, Case, write_published, write_weights

from flower_vla_ros import FlowerError, Observation, load_policy
from flower_vla_ros.models.flower.config import FlowerConfig
from flower_vla_ros.models.flower.options import Options
from flower_vla_ros.models.flower.random_weights import write_generated_checkpoint
from flower_vla_ros.models.flower.upstream import presets
from flower_vla_ros.models.flower.upstream.convert import open_florence, open_published
from flower_vla_ros.models.flower.upstream.hydra_config import read_run_config
from flower_vla_ros.models.flower.upstream.policy_spec import PERCENTILES, published_entry
from flower_vla_ros.models.io.hub import locate

load = functools.partial(load_policy, device="cpu", fast=False)
IMAGE = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)


def predict(policy, image=IMAGE, state=None):
    observation = Observation(dict.fromkeys(policy.spec.cameras, image), "pick up the cube", state)
    return policy.predict(observation, noise=np.zeros(policy.spec.noise_shape)).actions


@pytest.fixture(scope="module")
def calvin(tmp_path_factory):
    return write_generated_checkpoint(tmp_path_factory.mktemp("calvin model"), small=True)


@pytest.fixture(scope="module")
def pret(tmp_path_factory):
    return write_generated_checkpoint(tmp_path_factory.mktemp("pret"), "pret", small=True)


@pytest.fixture(scope="module")
def expected(calvin):
    return predict(load(calvin, image_size=32))


@pytest.fixture
def copy(calvin, tmp_path):
    return shutil.copytree(calvin, tmp_path / "copy")


def take_tensors(folder):
    tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def edit_config(folder, **changes):
    document = yaml.safe_load((folder / "config.yaml").read_text())
    (document.get("model") or document["trainer"]["agent"]["agent"]).update(changes)
    (folder / "config.yaml").write_text(yaml.safe_dump(document))


def test_every_container_gives_the_same_network(tmp_path):
    case = Case("tiny_pret_simpler")
    tensors = case.tensors()
    tensors[SHARED] = tensors[TWIN] = tensors[SHARED][:600].clone()
    folders = [write_published(tmp_path / layout, case, layout, tensors=tensors) for layout in LAYOUTS]
    # A training run keeps its tokenizer beside the weights or in the folder that is named.
    first, *others = (open_checkpoint(folder) for folder in folders)
    values = {name: stored.read() for name, stored in first.weights.items()}
    for other in others:
        assert other.config == first.config
        assert all(torch.equal(other.weights[name].read().float(), value) for name, value in values.items())


def test_a_file_finds_its_training_runs_config(copy, expected):
    (copy / ".hydra").mkdir()
    (copy / "config.yaml").rename(copy / ".hydra" / "config.yaml")
    edit = copy / "saved_models" / "epoch=19"
    edit.mkdir(parents=True)
    (copy / "tokenizer.json").rename(edit / "tokenizer.json")
    file = write_weights(edit, take_tensors(copy), "lightning")
    assert_array_equal(predict(load(file, image_size=32)), expected)
    assert np.abs(predict(load(file, image_size=32, ema=False)) - expected).max() > 0.01


def test_a_lightning_checkpoint_runs_no_code_and_supplies_its_arguments(copy, monkeypatch):
    module = types.ModuleType("absent_config_library")
    module.Node = type("Node", (), {"__module__": module.__name__})
    module.Attributes = type("Attributes", (dict,), {"__module__": module.__name__})

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(copy / "made"),)

    optimiser = module.Node()
    optimiser._content = {"cache": collections.defaultdict(dict), "parent": optimiser, "steps": collections.deque([1])}
    arguments = module.Attributes(act_window_size=6, use_second_view=False, optimizer=optimiser, hook=MakesFolder())
    with monkeypatch.context() as scope:
        scope.setitem(sys.modules, module.__name__, module)
        torch.save(
            {"state_dict": collections.OrderedDict(take_tensors(copy)), "hyper_parameters": arguments}, copy / "a.ckpt"
        )
    (copy / "config.yaml").unlink()
    assert predict(load(copy, image_size=32)).shape == (6, 7)
    assert not (copy / "made").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("dit.1.mlp.proj.weight"), "Missing tensors: dit.1.mlp.proj.weight"),
        (lambda t: t.pop("cond_linear.weight"), "lacks the tensor cond_linear.weight"),
        (lambda t: t.update({"action_decoders.nav.bias": torch.zeros(2)}), "Unknown tensors: action_decoders.nav.bias"),
        (lambda t: t.update({"cond_norm.weight": torch.zeros(3)}), r"cond_norm.weight is \[3\] and not \[64\]"),
        (lambda t: t.update({"agent.cond_norm.weight": torch.zeros(64)}), "cond_norm.weight twice"),
        (lambda t: t["cond_norm.weight"].fill_(torch.nan), "cond_norm.weight holds NaN"),
        (lambda t: t["adaln.eef_delta.modCX.1.weight"].zero_(), "never trained for eef_delta"),
        (lambda t: t.update({SHARED: t[SHARED][:9]}), "has 9 embeddings"),
    ],
)
def test_tensors_are_loaded_strictly(copy, change, message):
    tensors = take_tensors(copy)
    change(tensors)
    save_file(tensors, copy / "model.safetensors")
    with pytest.raises(FlowerError, match=message):
        load(copy)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_layers": 18}, r"Missing tensors: dit\.10"),
        ({"n_heads": 4}, "Wrong shapes"),
        ({"use_rope": False}, "Missing tensors: positional_encoding"),
        ({"act_window_size": "${nowhere}"}, "act_window_size is .* leads to no value"),
        ({"act_window_size": "${model.act_window_size}"}, "leads to no value"),
        ({"num_sampling_steps": "four"}, "num_sampling_steps: found 'four'"),
        ({"vlm_prompt_style": "terse"}, "vlm_prompt_style is 'terse'"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(copy, arguments, message):
    edit_config(copy, **arguments)
    with pytest.raises(FlowerError, match=message):
        load(copy)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", b"version https://git-lfs", "Cannot read the weights"),
        ("tokenizer.json", b"{", "Cannot read the tokenizer"),
        ("config.yaml", b"robot: franka", "has no FLOWER settings"),
        ("a.ckpt", b"PK\x03\x04 cut short", "as a PyTorch checkpoint"),
    ],
)
def test_a_damaged_file_is_named(copy, name, content, message):
    (copy / name).write_bytes(content)
    with pytest.raises(FlowerError, match=message):
        load(copy / name if name.endswith("ckpt") else copy)


def test_a_folder_must_hold_one_file_of_weights(tmp_path):
    with pytest.raises(FlowerError, match="holds no weights"):
        load(tmp_path)
    torch.save({"step": 3}, tmp_path / "1_model_weights.pt")
    with pytest.raises(FlowerError, match="holds no state dict"):
        load(tmp_path)
    torch.save(
        {"state_dict": {"a": torch.ones(1)}, "callbacks": {"EMA": {"ema_weights": []}}}, tmp_path / "2_model_weights.pt"
    )
    with pytest.raises(FlowerError, match=r"several files of weights: 1_model_weights\.pt, 2_"):
        load(tmp_path)
    with pytest.raises(FlowerError, match="EMA weights"):
        load(tmp_path / "2_model_weights.pt")


def test_configs_are_read_as_hydra_and_people_write_them(tmp_path):
    text = "dir: ${now:%H}\nside: 112\nsteps: ${other}\nother: 12\nrope_theta: 1e3\nact_window_size: ${.steps}\n"
    text += (
        "datamodule:\n  transforms: ${t}\nt:\n  val:\n    rgb_static:\n    - {_target_: a.Resize, size: ['${side}']}\n"
    )
    (tmp_path / "config.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    run = read_run_config(tmp_path / "config.yaml")
    assert (run.arguments.act_window_size, run.arguments.rope_theta, run.image_size) == (12, 1000, 112)
    assert (run.arguments.num_sampling_steps, run.variant) == (5, None)


def test_without_a_config_the_image_size_must_be_stated(copy, expected):
    (copy / "config.yaml").unlink()
    with pytest.raises(FlowerError, match="image_size="):
        load(copy)
    assert_array_equal(predict(load(copy, preset="libero", image_size=32)), expected)


def test_a_config_alone_predicts_but_guesses_no_size_and_no_units(calvin):
    policy = load(calvin)
    assert {dimension.quantity for dimension in policy.spec.actions} == {"unknown"}
    square = np.resize(IMAGE, (112, 112, 3))
    assert_array_equal(predict(policy, square), predict(load(calvin, preset="flower_libero_10"), square))
    with pytest.raises(FlowerError, match="image_size= or preset="):
        predict(policy)


def test_pret_without_a_stated_size_keeps_frames_of_a_published_one(pret):
    policy = load(pret, stats="bridge_dataset")
    for image, size in ((np.resize(IMAGE, (112, 112, 3)), 112), (IMAGE, 224)):
        assert_array_equal(predict(policy, image), predict(load(pret, stats="bridge_dataset", image_size=size), image))


@pytest.mark.parametrize(
    ("preset", "size", "rate_hz", "meaning", "opens_at"),
    [
        ("mbreuss/flower_calvin_abc", 224, 30, (0.02, 0.05, "euler_xyz_difference", "target"), 1),
        ("libero_goal", 112, 20, (0.05, 0.5, "rotation_vector", "measured"), -1),
    ],
)
def test_presets_say_what_the_numbers_mean(calvin, preset, size, rate_hz, meaning, opens_at):
    spec = load(calvin, preset=preset).spec
    x, *_, rz, gripper = spec.actions
    assert (spec.image_size, spec.rate_hz, spec.cameras) == (size, rate_hz, ("primary", "wrist"))
    assert (x.scale, rz.scale, rz.rotation, rz.adds_to) == meaning
    assert (x.unit, rz.unit, gripper.open, gripper.closed) == ("m", "rad", opens_at, -opens_at)


def test_every_data_set_has_statistics_that_leave_its_grippers_alone(pret):
    model = open_published(locate(pret), Options())
    for name in presets.DATA_SETS:
        entry = published_entry(model, Options(stats=name, use_state=False))
        assert entry.action_statistics.normalized == tuple(one.quantity != "gripper" for one in entry.spec.actions)
        assert (
            entry.valid(FlowerConfig()).sum()
            == {"eef_delta": 7, "joint_single": 8, "bimanual_nav": 16}[entry.spec.action_space]
        )


def test_statistics_turn_normalised_output_into_the_datas_units(pret):
    asking = {"prompt": presets.DATA_SETS["bridge_dataset"].prompt, "frequency": 5, "image_size": 32}
    raw = load(pret, stats="none", action_space="eef_delta", **asking)
    assert {dimension.unit for dimension in raw.spec.actions} == {None}
    known = json.loads(PERCENTILES.read_text())["bridge_dataset"]
    wanted = predict(raw)
    wanted[:, :6] = ((wanted + 1) / 2 * np.subtract(known["p99"], known["p01"]) + known["p01"])[:, :6]
    assert_allclose(predict(load(pret, stats="bridge_dataset", image_size=32)), wanted, atol=1e-6)
    assert_allclose(predict(load(pret, stats=f"{PERCENTILES}:bridge_dataset", **asking)), wanted, atol=1e-6)


def test_a_statistics_file_brings_the_state_and_how_to_ask(pret, tmp_path):
    bounds = {"q01": [0] * 14, "q99": [2] * 14, "mean": [1] * 14}
    document = {
        "action": bounds,
        "proprio": bounds,
        "action_space": "bimanual_nav",
        "prompt": "{instruction}",
        "frequency": 50,
    }
    (tmp_path / "my stats.json").write_text(json.dumps(document), encoding="utf-8-sig")
    policy = load(pret, stats=tmp_path / "my stats.json", image_size=32)
    raw = load(pret, stats="none", action_space="bimanual_nav", prompt="{instruction}", frequency=50, image_size=32)
    wanted = predict(raw, state=[0.5] * 14 + [0, 0])[:, :14] + [column not in (6, 13) for column in range(14)]
    assert_allclose(predict(policy, state=[1.5] * 14), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("pret", {}, "holds no action statistics.*bridge_dataset"),
        ("pret", {"stats": "bridge"}, "no file.*bridge_dataset"),
        ("pret", {"stats": PERCENTILES}, "holds the data sets"),
        ("pret", {"stats": "none"}, "action_space=, prompt=, frequency="),
        ("pret", {"stats": "droid", "action_space": "eef_delta"}, "is for joint_single"),
        ("pret", {"stats": "aloha_mobile"}, "no statistics of it"),
        ("pret", {"preset": "calvin"}, "the preset says calvin, its config says pret"),
        ("calvin", {"action_space": "joint_single"}, "never trained"),
        ("calvin", {"stats": "bridge_dataset"}, "never normalised"),
        ("calvin", {"preset": "kitchen"}, "mbreuss/flower_calvin_abc"),
        ("calvin", {"prompt": "Do it"}, "must contain {instruction}"),
        ("calvin", {"chunk_length": 101}, "100 rows"),
        ("calvin", {"image_size": 4000}, "grid of side 125"),
        ("calvin", {"frames": 50}, "fewer or smaller frames"),
        ("calvin", {"flow_vector": np.zeros(3)}, "Pass 64"),
        ("calvin", {"guidence": 2}, "no option.*guidence"),
        ("calvin", {"frequency": float("nan")}, "frequency"),
        ("calvin", {"dtype": "float8"}, "float32"),
        ("calvin", {"device": "cuda:99"}, "finds only"),
    ],
)
def test_options_that_cannot_be_served_are_refused(request, model, options, message):
    with pytest.raises(FlowerError, match=message):
        load(request.getfixturevalue(model), **options)


def test_the_published_width_cannot_serve_two_arms(pret, tmp_path):
    edit_config(shutil.copytree(pret, tmp_path / "narrow"), action_dim=8)
    with pytest.raises(FlowerError, match="can't serve the action space 'bimanual_nav'"):
        load(tmp_path / "narrow", stats="aloha_mobile")


@pytest.mark.parametrize("layout", ["microsoft", "transformers"])
def test_florence_alone_gives_the_vision_language_half(copy, layout):
    whole = {name: value.read().clone() for name, value in open_checkpoint(copy).weights.items() if name[:4] == "vlm."}
    tensors = {name[4:]: value for name, value in take_tensors(copy).items() if name[:4] == "vlm."}
    if layout == "transformers":
        names = {name: "model" + name[3:].replace(".projector", ".multi_modal_projector") for name in whole}
        tensors = {
            names[key].replace("model.encoder", "model.language_model.encoder"): whole[key].contiguous()
            for key in whole
        }
        del tensors["model.flow_vector"]
    save_file(
        tensors | {"language_model.model.decoder.x": torch.ones(1), "lm_head.weight": torch.ones(1)},
        copy / "model.safetensors",
    )
    _, _, weights = open_florence(copy)
    assert weights.keys() == whole.keys()
    assert all(torch.equal(weights[name].read(), value) for name, value in whole.items())


@pytest.fixture
def hub(copy, tmp_path, monkeypatch):
    """A stand-in for the hub on loopback, which serves `copy` as any of mbreuss's repositories. Lists its downloads."""
    commit, downloads = "a" * 40, []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, files = self.path.partition("?")[0], {file.name: file.read_bytes() for file in copy.iterdir()}
            if "/resolve/" in path:
                body = files[path.rpartition("/")[2]]
                downloads.extend([path.rpartition("/")[2]] * (self.command == "GET"))
            elif "/tree/" in path:
                tree = [
                    {"type": "file", "path": k, "size": len(v), "oid": hashlib.sha1(v).hexdigest()}
                    for k, v in files.items()
                ]
                body = json.dumps(tree).encode()
            else:
                body = json.dumps(
                    {"id": "a/b", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
                ).encode()
            self.send_response(200 if "/mbreuss/" in path else 404)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        place = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path / "cache", "token": False}
        monkeypatch.setattr(
            huggingface_hub, "snapshot_download", functools.partial(huggingface_hub.snapshot_download, **place)
        )
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield downloads
        server.shutdown()


def test_a_hub_id_downloads_only_what_is_needed_and_then_works_offline(hub, copy, expected, monkeypatch):
    (copy / "config.yaml").unlink()
    (copy / "training.log").write_text("long")
    (copy / "last.ckpt").write_text("large")
    assert load("mbreuss/flower_libero_goal").spec.image_size == 112
    assert sorted(hub) == ["model.safetensors", "tokenizer.json"]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_array_equal(predict(load("mbreuss/flower_libero_goal", image_size=32)), expected)


def test_a_repository_of_weights_alone_needs_the_tokenizer_from_elsewhere(hub, copy):
    (copy / "config.yaml").unlink()
    (copy / "tokenizer.json").unlink()
    with pytest.raises(FlowerError, match=r"model\.safetensors has no tokenizer\.json beside it"):
        load("mbreuss/flower_libero_goal")


def test_a_wrong_name_is_refused_and_a_wrong_path_is_not_downloaded(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FlowerError, match="downloading it from the Hugging Face hub failed"):
        load("nobody/nothing")
    (tmp_path / "mbreuss").mkdir()
    for name in ("mbreuss/mistyped", "runs/model.safetensors", str(tmp_path / "absent")):
        with pytest.raises(FlowerError, match="does not exist"):
            load(name)
    assert hub == []
