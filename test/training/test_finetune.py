import json
import resource
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import open_checkpoint, write_tiny_checkpoint
from support.recordings import new_bag, picture, wave, write_bag
from support.reference_cases import Case, write_published
from support.robots import JOINTS, arm, mobile, spec_for
from support.training import finetune, run, save_profile

from flower_vla_ros import Observation, load_policy
from flower_vla_ros.data.cache import TableBuilder
from flower_vla_ros.data.selection import Selection
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.flower.text import byte_tokenizer, prompt_template
from flower_vla_ros.robots.action_map import ActionMap
from flower_vla_ros.training.init_model import build_network, open_start, widened
from flower_vla_ros.training.run_dir import Workspace
from flower_vla_ros.training.settings import TrainSettings

ARM = arm()
PROMPT = prompt_template("mobile", "joint position", arms=2)


@pytest.fixture(scope="module")
def bag(tmp_path_factory):
    return write_bag(tmp_path_factory.mktemp("bags") / "waves", ARM, "joint_single", episodes=5)


@pytest.fixture
def usual(tmp_path):
    return {"robot": save_profile(tmp_path, ARM), "output": tmp_path / "out"}


def predict(policy, instruction="wave"):
    observation = Observation(dict.fromkeys(policy.spec.cameras, picture(0)), instruction, [0] * len(policy.spec.state))
    return policy.predict(observation).actions


def test_a_policy_learns_the_recording_and_describes_itself(tmp_path, bag, usual):
    report = finetune(bag, steps=250, batch_size=8, learning_rate=0.01, relative_joints=True, **usual)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["arm.yaml", "out"]
    files = ["flower.json", "loss.png", "model.safetensors", "tokenizer.json", "training.json"]
    assert sorted(path.name for path in usual["output"].iterdir()) == files
    assert len(report["data"]["arm/joint_single"]["held_out_episodes"]) == 1
    assert report["losses"]["held_out"] < 0.4

    summary = run("replay", bag, robot=usual["robot"], checkpoint=usual["output"], plot=tmp_path / "plot.png")
    errors = np.array(
        [[figures["mean_error"], figures["mean_error_if_still"]] for figures in summary["channels"].values()]
    )
    assert (errors[:, 0] < 0.5 * errors[:, 1]).all()

    spec = load_policy(usual["output"]).spec
    assert (spec.cameras, spec.rate_hz, spec.chunk_length) == (("primary", "wrist"), 10, 10)
    assert (spec.actions[0].name, spec.actions[0].unit) == ("j0", "rad")
    with pytest.raises(FlowerError, match="trained with j0"):
        ActionMap(arm(actions={"joint_single": ARM.actions["joint_single"][::-1]}), spec)


def test_robots_and_action_spaces_mix_each_with_its_profile(tmp_path, bag, usual):
    one_eyed = mobile(cameras={"head": "head/image_raw"})
    driving = write_bag(tmp_path / "driving", one_eyed, "bimanual_nav", instruction="drive")
    twists = write_bag(tmp_path / "twists", ARM, "eef_delta")
    data = bag, f"{usual['robot']}:eef_delta={twists}", f"{save_profile(tmp_path, one_eyed)}={driving}"
    report = finetune(*data, batch_size=16, frames=2, accumulate=2, gradient_checkpointing=True, **usual)
    assert list(report["data"]) == ["arm/joint_single", "arm/eef_delta", "mobile/bimanual_nav"]
    shapes = [predict(load_policy(usual["output"], stats=name), "drive wave").shape for name in report["data"]]
    assert shapes == [(10, 8), (10, 7), (10, 16)]


@pytest.mark.parametrize(
    ("freeze", "frozen"),
    [
        ([], ()),
        (["vlm"], ("vlm.",)),
        (["vision"], ("vlm.vision_tower.",)),
        (["embeddings"], ("vlm.encoder.embed_tokens.",)),
        (["vision", "embeddings"], ("vlm.vision_tower.", "vlm.encoder.embed_tokens.")),
    ],
)
def test_each_freeze_setting_keeps_its_tensors_and_trains_all_others(tmp_path, bag, usual, freeze, frozen):
    spec = spec_for(ARM, "joint_single")
    start = write_tiny_checkpoint(tmp_path / "start", spec, action_heads={"joint_single": 8})
    assert finetune(bag, from_=start, freeze=freeze, **usual)["fresh_tensors"] == []
    before, after = (load_file(folder / "model.safetensors") for folder in (start, usual["output"]))
    trainable = dict(open_checkpoint(start).network().named_parameters())
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in trainable if not name.startswith(frozen)}


def test_a_dimension_that_rarely_moves_keeps_its_whole_range(tmp_path):
    def script(seconds):
        return wave(profile, "bimanual_nav", seconds) | {"base.forward": 0.3 * (seconds == 10), "base.yaw": 0.0}

    profile = mobile()
    with new_bag(tmp_path / "bag", profile) as recorder:
        recorder.demonstrate("", 0, 20, script)
    report = finetune(tmp_path / "bag", robot=save_profile(tmp_path, profile), output=tmp_path / "out")
    assert report["data"]["mobile/bimanual_nav"]["rarely_moving"] == ["base.forward", "base.yaw"]
    policy = load_policy(tmp_path / "out")
    statistics = policy.entry.action_statistics
    assert (statistics.low[14], statistics.high[14]) == pytest.approx((0, 0.3))
    assert -0.3 < statistics.low[0] < -0.29
    assert (predict(policy)[:, 15] == 0).all()


@pytest.mark.parametrize(("case", "layout"), [("tiny_pret_eef", "pret_pt"), ("tiny_calvin_one_view", "published")])
def test_a_published_checkpoint_widens_to_bimanual_nav_with_three_cameras(tmp_path, case, layout):
    profile = mobile(cameras={role: f"{role}/image_raw" for role in ("head", "left", "right")})
    start = write_published(tmp_path / "start", case, layout, tokenizer=byte_tokenizer([PROMPT]))
    before = open_checkpoint(start)
    assert before.config.action_dim < 16
    bag, chunk_length = write_bag(tmp_path / "bag", profile, "bimanual_nav"), before.config.max_chunk_length + 3
    options = {"chunk_length": chunk_length, "image_size": 32, "freeze": "vlm", "learning_rate": 1e-9, "steps": 1}
    report = finetune(bag, robot=save_profile(tmp_path, profile), from_=start, output=tmp_path / "out", **options)

    after = open_checkpoint(tmp_path / "out")
    assert set(report["fresh_tensors"]) == after.weights.keys() - before.weights.keys()
    assert ("flow.state_encoders.bimanual_nav.fc1.weight" in report["fresh_tensors"]) == ("calvin" in case)
    for name, stored in before.weights.items():
        kept = after.weights[name].read()[: stored.shape[0]]
        torch.testing.assert_close(kept, stored.read().float(), atol=1e-6, rtol=0)
    policy = load_policy(tmp_path / "out")
    assert policy.spec.cameras == ("head", "left", "right")
    assert predict(policy).shape == (chunk_length, 16)


def test_florence_gives_the_vlm_and_the_flow_transformer_starts_fresh(tmp_path, bag, usual):
    (start := tmp_path / "florence").mkdir()
    tensors = {
        name[4:]: value.clone()
        for name, value in Case("tiny_calvin_one_view").tensors().items()
        if name.startswith("vlm.")
    }
    save_file(tensors, start / "model.safetensors")
    (start / "config.json").write_text(json.dumps({"model_type": "florence2"}))
    byte_tokenizer([]).save(str(start / "tokenizer.json"))
    opened = open_start(TrainSettings(start=str(start)))
    config = widened(opened, [spec_for(ARM, "joint_single")], TrainSettings(start=str(start)))
    network, fresh = build_network(config.model_copy(update={"width": 32, "layers": 1}), opened.weights)
    assert set(fresh) == {name for name, _ in network.named_parameters() if name.startswith("flow.")}
    embeddings = tensors["language_model.model.shared.weight"]
    torch.testing.assert_close(network.vlm.encoder.embed_tokens.weight, embeddings[: config.encoder.vocabulary])


def test_training_on_keeps_the_layout_the_scale_and_the_known_words(tmp_path, bag, usual):
    finetune(bag, rate_hz=5, camera="wrist", relative_joints=True, **usual)
    short = write_bag(tmp_path / "short", ARM, "joint_single", seconds=0.6, instruction="a new wave")
    report = finetune(short, robot=usual["robot"], from_=usual["output"], freeze="vlm", output=tmp_path / "on")
    assert report["fresh_tensors"] == ["vlm.encoder.embed_tokens.weight"]
    old, new = load_policy(usual["output"]), load_policy(tmp_path / "on")
    assert (new.spec.rate_hz, new.spec.cameras, new.entry.relative_joints) == (5, ("wrist",), True)
    assert all(np.less_equal(new.entry.action_statistics.low, old.entry.action_statistics.low))
    rows = [one.network.vlm.encoder.embed_tokens.weight[one.tokenizer.token_to_id("wave")] for one in (old, new)]
    assert torch.equal(*rows)
    assert predict(new, "A new wave.").shape == (5, 8)


def test_text_dropout_guidance_and_mixed_precision_are_trained_and_stored(bag, usual):
    options = {"text_dropout": 0.5, "guidance": 2, "token_dropout": 0.2, "time_sampler": "ln", "dtype": "bfloat16"}
    finetune(bag, no_state=True, optimizer="adamw", **options, **usual)
    config = open_checkpoint(usual["output"]).config
    assert (config.dropout.text, config.dropout.token, config.guidance, config.guidance_start) == (0.5, 0.2, 2, None)
    assert load_policy(usual["output"]).spec.state == ()


def test_the_mask_loss_finds_the_target_and_adds_nothing_to_the_policy(tmp_path, usual):
    with new_bag(tmp_path / "bag", ARM) as recorder:
        for tick in range(16):
            mask = np.zeros((32, 32), np.uint8)
            mask[8 * (tick // 4) :, 8 * (tick % 4) :][:8, :8] = 255
            recorder.joints(tick / 10)
            recorder.mirror(tick / 10, wave(ARM, "joint_single", tick / 10))
            recorder.image("primary/image_raw", tick / 10, np.dstack([mask] * 3))
            recorder.image("primary/target_mask", tick / 10, mask)
            recorder.image("wrist/image_raw", tick / 10, picture(0))
    finetune(tmp_path / "bag", mask_loss=1, steps=30, learning_rate=0.01, **usual)
    history = json.loads((usual["output"] / "training.json").read_text())["history"]
    assert history[-1]["mask"] < 0.3 * history[0]["mask"]
    assert predict(load_policy(usual["output"])).shape == (10, 8)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"size": None}, "either --from"),
        ({"guidance": 2}, "--text-dropout"),
        ({"freeze": "all"}, "'vlm', 'vision' or 'embeddings'"),
        ({"camera": "head"}, "--camera names"),
        ({"robot": None}, "no robot profile"),
        ({"action_space": "bimanual_nav"}, "maps the action spaces"),
        ({"image_size": 4000}, "image_size 4000"),
        ({"mask_loss": 1}, "no frame has a target mask"),
        ({"exclude": "waves"}, "5 episode.s.: excluded"),
        ({"instruction": "wave " * 40}, "Shorten the instruction"),
        ({"learning_rate": 1e30}, "Lower --learning-rate"),
    ],
)
def test_a_run_that_cannot_work_is_refused_and_leaves_no_checkpoint(bag, usual, options, complaint):
    with pytest.raises(FlowerError, match=complaint):
        finetune(bag, **usual | options)
    assert not usual["output"].exists()


@pytest.mark.parametrize(
    ("actions", "complaint"),
    [({"joint_single": JOINTS}, "has 7 entries, not 8"), ({"joint_singel": JOINTS}, "has heads only for")],
)
def test_an_action_space_that_fits_no_head_is_refused(tmp_path, bag, actions, complaint):
    with pytest.raises(FlowerError, match=complaint):
        finetune(bag, robot=save_profile(tmp_path, arm(actions=actions)), output=tmp_path / "out")


@pytest.mark.parametrize("name", ["out", "out.unfinished"])
def test_a_folder_of_the_users_is_never_written_to(tmp_path, bag, usual, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "notes.txt").write_text("mine")
    with pytest.raises(FlowerError, match="Choose another --output"):
        finetune(bag, **usual)
    assert [path.name for path in (tmp_path / name).iterdir()] == ["notes.txt"]


def test_two_runs_cannot_share_an_output(bag, usual):
    with Workspace(usual["output"]).claimed(), pytest.raises(FlowerError, match="Another run"):
        finetune(bag, **usual)


@contextmanager
def room_for(size):
    """Writes past this many bytes of a file fail, as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("size", "place"), [(10_000, "unfinished: "), (150_000, "step-0+1: "), (500_000, "step-0+1: ")]
)
def test_a_full_disk_is_reported_and_the_run_can_be_repeated(tmp_path, usual, size, place):
    bag = write_bag(tmp_path / "bag", ARM, "joint_single")
    with pytest.raises(FlowerError, match=f"Cannot write to .*{place}.*disk has room"), room_for(size):
        finetune(bag, save_every=1, **usual)
    assert not list(tmp_path.rglob("model.safetensors"))
    assert finetune(bag, save_every=1, **usual)["losses"]["step"] == 2


def test_kept_samples_are_reused_until_the_recording_changes(tmp_path, usual):
    bag, cache = write_bag(tmp_path / "bag", ARM, "joint_single"), tmp_path / "cache"
    for name in "ab":
        finetune(bag, cache=cache, **usual | {"output": tmp_path / name})
    assert len(list(cache.glob("samples-*"))) == 1
    shutil.rmtree(bag)
    write_bag(bag, ARM, "joint_single", seconds=1)
    assert finetune(bag, cache=cache, **usual)["data"]["arm/joint_single"]["samples"] == 10


def test_what_a_killed_run_left_in_the_cache_is_removed(tmp_path, bag, usual):
    (left := tmp_path / "cache" / ".reading-killed" / "samples-0").mkdir(parents=True)
    finetune(bag, cache=tmp_path / "cache", **usual)
    assert not left.parent.exists()


def test_two_runs_may_read_the_same_recordings_into_one_cache_at_once(tmp_path, bag):
    mapping = ActionMap(ARM, spec_for(ARM, "joint_single"))
    first, second = (TableBuilder([bag], mapping, Selection(), "bilinear", masks=False) for _ in range(2))
    first.build(tmp_path, progress=lambda: second.build(tmp_path, progress=lambda: None))
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == [first.name]


def test_a_full_gpu_names_the_options_that_save_memory(bag, usual, monkeypatch):
    def allocate(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("flower_vla_ros.training.loss.Objective.forward", allocate)
    with pytest.raises(FlowerError, match=r"out of memory\. .*--batch-size"):
        finetune(bag, **usual)
