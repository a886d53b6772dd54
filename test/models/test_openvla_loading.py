"""OpenVLA's folders, statistics and presets, and what is refused."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file, save_file
from support.openvla import edit

from flower_vla_ros import FlowerError, Observation, load_policy
from flower_vla_ros.models.accel.self_test import probe_image
from flower_vla_ros.models.io import hub
from flower_vla_ros.models.openvla import random_weights
from flower_vla_ros.models.openvla.files import CONFIG, INDEX, PROCESSOR, SHARDS, STATISTICS, WEIGHTS
from flower_vla_ros.models.openvla.tensor_names import HEAD, TOWERS
from flower_vla_ros.models.openvla.text import PROMPTS
from flower_vla_ros.remote.codec import array_to_json
from flower_vla_ros.robots.action_map import ActionMap, describe_actions
from flower_vla_ros.robots.profile import load_profile
from flower_vla_ros.serving.openvla_adapter import read_act

FRAME = probe_image(48, 64, 0)
SEEN = Observation({"primary": FRAME}, random_weights.INSTRUCTION)
OWN = {"action": {"q01": [-1] * 7, "q99": [3] * 7}}
SHARD = "model-00001-of-00003.safetensors"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(random_weights, "SHARD_PARAMETERS", 1_000_000)
        return random_weights.write_generated_checkpoint(tmp_path_factory.mktemp("openvla"), small=True)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run_v01")


def load(path, **options):
    return load_policy(path, **{"device": "cpu", "stats": "bridge_orig", "fast": False} | options)


def write(path, document):
    path.write_text(json.dumps(document))


def as_one_file(folder, change=lambda tensors: tensors):
    tensors = {name: one.clone() for shard in folder.glob(SHARDS) for name, one in load_file(shard).items()}
    for path in [folder / INDEX, *folder.glob(SHARDS)]:
        path.unlink()
    save_file(change(tensors), folder / WEIGHTS)


def logits(policy):
    return policy.decoder.action_logits([policy.model_view(FRAME)], [[1, 7, 8]], np.arange(31800, 31807)[None])


def test_every_layout_and_path_gives_the_same_policy(original, folder):
    expected = logits(load(original))
    for name in (CONFIG, INDEX, SHARD):
        assert_array_equal(logits(load(folder / name)), expected)
    (folder / CONFIG).write_text((folder / CONFIG).read_text(), encoding="utf-16")
    (folder / "modeling_prismatic.py").write_text("raise SystemExit")
    as_one_file(folder, lambda tensors: {name: one.float() for name, one in tensors.items()})
    for path in (folder, folder / WEIGHTS):
        assert_array_equal(logits(load(path)), expected)


def test_a_hub_id_implies_its_preset_and_downloads_only_what_it_needs(folder, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    cache.mkdir()

    def download(_, patterns, revision=None):
        for path in (path for pattern in patterns for path in folder.glob(pattern)):
            shutil.copy(path, cache)
        return cache

    monkeypatch.setattr(hub, "download", download)
    (folder / "training_state.pt").touch()
    write(folder / STATISTICS, {"libero_10_no_noops": OWN, "other": OWN})
    with pytest.raises(FlowerError, match="no action statistics named 'libero_goal'"):
        load("openvla/openvla-7b-finetuned-libero-goal", stats=None)
    assert not list(cache.glob(SHARDS))
    policy = load("openvla/openvla-7b-finetuned-libero-10", stats=None)
    assert (policy.entry.image_steps, policy.entry.statistics.high[0]) == (("rotate", "jpeg", "crop"), 3)
    assert not (cache / "training_state.pt").exists()


def test_statistics_are_never_guessed_and_a_fine_tunes_replace_the_configs(folder, tmp_path):
    with pytest.raises(FlowerError, match=r"2 sets of action statistics.*bridge_orig"):
        load(folder, stats=None)
    write(tmp_path / "elsewhere.json", {"a": OWN, "b": {"action": {"q01": [0], "q99": [1]}}})
    assert load(folder, stats=f"{tmp_path}/elsewhere.json:b", fast=True).predict(SEEN).actions.shape == (1, 1)
    write(folder / STATISTICS, {"mine": OWN})
    with pytest.raises(FlowerError, match=r"dataset_statistics.json has no .* 'bridge_orig'.*\['mine'\]"):
        load(folder)
    policy = load(folder, stats=None)
    assert_allclose(policy.predict(SEEN).actions, 2 * policy.action_tokens.decode(policy.generate([SEEN])) + 1)


@pytest.mark.parametrize(
    ("options", "steps", "rate_hz"),
    [
        ({}, (), 5),
        ({"preset": "openvla/openvla-7b"}, ("jpeg",), 5),
        ({"preset": "base", "image_steps": ["crop"], "frequency": 4}, ("crop",), 4),
        ({"preset": "libero_spatial", "stats": None}, ("rotate", "jpeg", "crop"), 20),
        ({"stats": "libero_spatial"}, (), None),
    ],
)
def test_only_a_checkpoint_whose_meaning_is_known_drives_a_robot(original, options, steps, rate_hz):
    policy = load(original, **options)
    assert (policy.entry.image_steps, policy.spec.rate_hz, policy.spec.chunk_length) == (steps, rate_hz, 1)
    if rate_hz:
        moved = ActionMap(load_profile("sim_arm"), policy.spec).to_robot(np.ones((1, 7)))[0]
        assert moved[[0, 6]] == pytest.approx([0.05 if rate_hz == 20 else 1, 0.06])
    else:
        with pytest.raises(FlowerError, match="preset"):
            ActionMap(load_profile("sim_arm"), policy.spec)


def test_a_fine_tune_declares_its_meaning_and_its_image_steps_together(folder):
    profile = load_profile("sim_arm")
    own = OWN | {"rate_hz": 10, "dimensions": [one.model_dump() for one in describe_actions(profile, "eef_delta")]}
    write(folder / STATISTICS, {"mine": own})
    with pytest.raises(FlowerError, match="no image_steps"):
        load(folder, stats=None, preset="base")
    edit(folder / STATISTICS, mine={"image_steps": ["jpeg", "crop"]})
    policy = load(folder, stats=None)
    assert (ActionMap(profile, policy.spec).step_ns, policy.entry.image_steps) == (100_000_000, ("jpeg", "crop"))


def test_the_prompt_follows_the_language_model_and_never_the_folders_name(folder):
    assert load(folder).entry.prompt == PROMPTS["openvla"]
    assert load(folder, preset="openvla/openvla-v01-7b").entry.prompt == PROMPTS["v01"]
    edit(folder / CONFIG, llm_backbone_id="vicuna-v15-7b")
    assert load(folder).entry.prompt == PROMPTS["v01"]
    assert load(folder, prompt="Do {instruction}").entry.prompt == "Do {instruction}"


def test_post_act_chooses_statistics_by_name_and_takes_no_image_steps(original):
    served = load(original, preset="libero", stats="libero_spatial")

    def act(**fields):
        body = json.dumps({"image": array_to_json(FRAME), "instruction": SEEN.instruction, **fields})
        return read_act(body.encode(), served, "libero_spatial")

    for read, stats in ((act(), "libero_spatial"), (act(unnorm_key="bridge_orig"), "bridge_orig")):
        actions = read.policy.predict(read.request.observation).actions
        assert_array_equal(read.convert(actions), load(original, stats=stats).predict(SEEN).actions)
    assert act().policy is act().policy
    with pytest.raises(FlowerError, match="no action statistics named"):
        act(unnorm_key=str(original / CONFIG))


@pytest.mark.parametrize(
    "changes",
    [
        {"text_config": {"rms_norm_eps": 0.1}},
        {"text_config": {"rope_theta": 100}},
        {"text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 100}}},
        {"text_config": {"tie_word_embeddings": True}},
        {"timm_override_act_layers": ["quick_gelu", None]},
        {"pad_to_multiple_of": 32},
    ],
    ids=str,
)
def test_a_stated_setting_takes_effect(original, folder, changes):
    edit(folder / CONFIG, **changes)
    assert np.abs(logits(load(folder)) - logits(load(original))).max() > 1e-3


def test_shared_key_heads_compute_what_repeated_ones_do(original, folder, tmp_path):
    def first_head(times):
        return lambda tensors: {
            name: one[:16].repeat(times, 1) if "k_proj" in name or "v_proj" in name else one
            for name, one in tensors.items()
        }

    as_one_file(folder, first_head(1))
    edit(folder / CONFIG, text_config={"num_key_value_heads": 1})
    as_one_file(shutil.copytree(original, tmp_path / "repeated"), first_head(2))
    assert_allclose(logits(load(folder)), logits(load(tmp_path / "repeated")), atol=1e-4)


def test_one_tower_has_a_projector_of_two_layers(folder):
    def one_tower(tensors):
        kept = {name: one for name, one in tensors.items() if not name.startswith((TOWERS[1], "projector."))}
        last = {leaf: tensors[f"projector.fc3.{leaf}"] for leaf in ("weight", "bias")}
        return kept | {f"projector.fc{n}.{leaf}": one.clone() for n in (1, 2) for leaf, one in last.items()}

    as_one_file(folder, one_tower)
    with pytest.raises(FlowerError, match="normalises for 2 towers"):
        load(folder)
    edit(folder / PROCESSOR, **{key: value[:1] for key, value in random_weights.PROCESSOR.items() if key.endswith("s")})
    assert load(folder, fast=True).predict(SEEN).actions.shape == (1, 7)


def leave_only_an_adapter(folder):
    for path in folder.iterdir():
        path.unlink()
    write(folder / "adapter_config.json", {"peft_type": "LORA"})
    save_file({"lora_A.weight": torch.ones(1)}, folder / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: (f / "action_head--150000_checkpoint.pt").touch(), "OpenVLA-OFT.*action_head"),
        (lambda f: (f / "proprio_projector--150000_checkpoint.pt").touch(), "OpenVLA-OFT"),
        (lambda f: (f / "lora_adapter").mkdir(), "OpenVLA-OFT"),
        (leave_only_an_adapter, "unmerged LoRA adapter"),
        (lambda f: write(f / CONFIG, {"vla": {}}), "Prismatic"),
        (lambda f: (f / CONFIG).write_text("{"), "config.json is not valid JSON"),
        (lambda f: (f / SHARD).unlink(), "lacks the shards"),
        (lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:-9]), "Cannot read the weights"),
        (lambda f: edit(f / INDEX, weight_map={HEAD: "../other.safetensors"}), "weight_map"),
        (lambda f: (f / PROCESSOR).unlink(), "Cannot read .*preprocessor_config.json"),
        (lambda f: (f / STATISTICS).symlink_to("gone"), "Cannot read .*dataset_statistics.json"),
        (lambda f: write(f / STATISTICS, []), "dictionary"),
        (lambda f: write(f / STATISTICS, {"bridge_orig": {"action": {"q01": [0], "q99": [1]}}}), "of 1 numbers"),
        (lambda f: edit(f / "tokenizer.json", post_processor=None), "begins a prompt with id"),
        (lambda f: edit(f / CONFIG, text_config={"num_hidden_layers": 3}), "Missing tensors"),
        (lambda f: edit(f / CONFIG, text_config={"num_attention_heads": 5}), "num_attention_heads is 5"),
        (lambda f: edit(f / CONFIG, text_config={"rope_scaling": {"factor": 2}}), "rope_scaling"),
        (lambda f: edit(f / CONFIG, use_fused_vision_backbone=False), "towers"),
        (lambda f: as_one_file(f, lambda t: t | {"film.weight": torch.ones(1)}), "Unknown tensors: film"),
        (lambda f: as_one_file(f, lambda t: t | {HEAD: t[HEAD] / 0}), "NaN or infinity"),
    ],
)
def test_a_folder_that_would_run_as_something_else_is_refused(folder, spoil, message):
    spoil(folder)
    with pytest.raises(FlowerError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guidance": 2}, "no option"),
        ({"preset": "calvin"}, "For OpenVLA, choose"),
        ({"prompt": "v02"}, "template"),
        ({"image_steps": ["flip"]}, "image_steps"),
        ({"action_space": "joint_single"}, "is eef_delta"),
    ],
)
def test_bad_options_are_refused(original, options, message):
    with pytest.raises(FlowerError, match=message):
        load(original, **options)


def test_predict_takes_the_newest_frame_and_refuses_what_it_cannot_honour(original):
    policy = load(original)
    history = Observation({"primary": np.stack([FRAME * 0, FRAME])}, SEEN.instruction.upper())
    assert_array_equal(policy.predict(history, prefix=[]).actions, policy.predict(SEEN).actions)
    with pytest.raises(FlowerError, match="continue a prefix"):
        policy.predict(SEEN, prefix=np.zeros((1, 7)))
    with pytest.raises(FlowerError, match="Shorten the instruction"):
        policy.predict(Observation(SEEN.images, "杯" * 1000))


def test_without_torch_loading_names_the_extra(original):
    code = "import sys; sys.modules['torch'] = None; import flower_vla_ros; flower_vla_ros.load_policy(sys.argv[1])"
    errors = subprocess.run([sys.executable, "-c", code, original], capture_output=True, text=True).stderr
    assert "FlowerError: Running a checkpoint needs torch" in errors
    assert "[model]" in errors
