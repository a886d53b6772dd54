"""How a checkpoint's family is found, and what a new family has to implement."""

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.checkpoints import plain_spec

from flower_vla_ros import ActionChunk, FlowerError, Observation, Policy, PolicySpec, Preprocessing, load_policy
from flower_vla_ros.models import families
from flower_vla_ros.models.openvla.random_weights import write_generated_checkpoint

FRAME = np.arange(6 * 8 * 3, dtype=np.uint8).reshape(6, 8, 3)


class Constant(Policy):
    spec = plain_spec(cameras=("primary",)).with_square_images("bilinear", turn_180=True)

    def infer(self, requests):
        return [ActionChunk(np.full((8, 7), one.delay_steps), self.spec.action_names) for one in requests]


def test_a_family_is_one_row_of_the_table_and_one_method(tmp_path, monkeypatch):
    row = families.Family(
        "Constant", "constant.txt", lambda s: (s.folder / "constant.txt").exists(), lambda _: Constant()
    )
    monkeypatch.setattr(families, "FAMILIES", (row, *families.FAMILIES))
    (tmp_path / "constant.txt").touch()
    policy, seen = load_policy(tmp_path), Observation({"primary": FRAME}, "go")
    assert policy.predict(seen, delay_steps=3).actions[0, 0] == 3
    assert [chunk.actions[0, 0] for chunk in policy.predict_batch([seen, seen], delay_steps=[1, 2])] == [1, 2]
    view = policy.model_view(FRAME)
    assert view.shape == (32, 32, 3)
    np.testing.assert_array_equal(view[0, 0], FRAME[-1, -1])
    with pytest.raises(FlowerError, match="Add 'primary'"):
        policy.predict(Observation({}, "go"))


@pytest.mark.parametrize("name", ["model.safetensors", "model-00001-of-00002.safetensors"])
def test_another_models_folder_is_told_what_each_family_expects(tmp_path, name):
    (tmp_path / "config.json").write_text('{"type": "smolvla"}')
    save_file({"model.action_in_proj.weight": np.ones((2, 2), np.float32)}, tmp_path / name)
    with pytest.raises(FlowerError, match=rf"It contains config\.json, {name}") as error:
        load_policy(tmp_path)
    assert 'OpenVLA needs config.json with "model_type": "openvla"' in str(error.value)
    assert "FLOWER needs flower.json" in str(error.value)


@pytest.mark.parametrize("steps", [[], ["rotate", "jpeg", "crop"]])
def test_openvla_declares_that_it_needs_whole_frames_and_whether_it_turns_them(tmp_path, steps):
    policy = load_policy(
        write_generated_checkpoint(tmp_path, small=True), stats="bridge_orig", image_steps=steps, fast=False
    )
    side = policy.spec.image_size
    assert policy.spec.preprocessing == (
        Preprocessing(camera="primary", height=side, width=side, turn_180=bool(steps)),
    )
    assert not policy.for_http(None).spec.preprocessing[0].turn_180


def test_a_spec_cannot_preprocess_a_camera_that_it_lacks():
    with pytest.raises(ValueError, match="at most one entry for each"):
        PolicySpec.model_validate(Constant.spec.model_dump() | {"cameras": ["wrist"]})
