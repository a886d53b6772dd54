"""`serve` and `finetune` at full size on the stand-in GPU."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch
from support import null_gpu
from support.recordings import write_bag
from support.robots import arm
from support.serving import server_process
from support.training import finetune, save_profile

from flower_vla_ros import Observation, load_policy
from flower_vla_ros.training.trainer import Trainer

GIB = 1 << 30


def test_a_warm_server_only_replays(full_flower):
    def ask(url, height):
        with closing(load_policy(url, deadline_s=60)) as remote:
            images = dict.fromkeys(remote.spec.cameras, np.zeros((height, 640, 3), np.uint8))
            return [remote.predict(Observation(images, "go " * words)).actions.shape for words in range(1, 6)]

    with server_process(full_flower, "--preset", "calvin", "--kernels", "--no-compile", "--max-batch", 4) as (_, url):
        graphs = null_gpu.captures(null_gpu.events())
        # The load's own, and one for each of the batch sizes 4, 2 and 1.
        assert [any("product_kernel" in node.name for node in nodes) for nodes in graphs] == [True] * 4
        with ThreadPoolExecutor(5) as clients:
            assert list(clients.map(ask, [url] * 5, [360, 480, 480, 720, 720])) == [[(10, 7)] * 5] * 5
        assert 25 / 4 <= null_gpu.only_replays(null_gpu.events()) <= 25


def test_the_large_recipe_fits_a_24_gb_card(full_flower, tmp_path, monkeypatch):
    class StepsTakenError(Exception):
        """Ends the run before it would write gigabytes of zeros."""

    take_step, steps = Trainer._take_step, []

    def counted_step(trainer):
        null_gpu.events()
        losses = take_step(trainer)
        steps.append((trainer.recipe, null_gpu.events()))
        if len(steps) == 2:
            raise StepsTakenError
        return losses

    monkeypatch.setattr(Trainer, "_take_step", counted_step)
    bag, robot = write_bag(tmp_path / "bag", arm(), "joint_single", episodes=5), save_profile(tmp_path, arm())
    with pytest.raises(StepsTakenError):
        finetune(
            bag,
            from_=full_flower,
            preset="calvin",
            robot=robot,
            output=tmp_path / "out",
            device=None,
            batch_size=None,
            ema=0,
        )
    recipe, found = steps[-1]
    assert (recipe.batch_size, recipe.gradient_checkpointing) == (8, True)
    assert sum(event.kind in null_gpu.LAUNCHES for event in found) <= 12_500 * recipe.accumulate
    assert 12 * GIB < torch.cuda.max_memory_reserved() <= 20 * GIB


def test_a_small_model_trains_on_the_gpu_and_its_checkpoint_loads_there(tmp_path):
    bag, robot = write_bag(tmp_path / "bag", arm(), "joint_single", episodes=5), save_profile(tmp_path, arm())
    finetune(bag, robot=robot, output=tmp_path / "out", device=None)
    assert any(event.name == "convolution_backward" for event in null_gpu.events())
    load_policy(tmp_path / "out")
    assert len(null_gpu.captures(null_gpu.events())) == 1
