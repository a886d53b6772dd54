import numpy as np
import pytest
import torch
from support.checkpoints import plain_spec

from flower_vla_ros.models.flower.layers import rope_tables
from flower_vla_ros.models.io.weights import LazyTensor
from flower_vla_ros.training.augmentation import jitter_colours, shift
from flower_vla_ros.training.init_model import longer_rope
from flower_vla_ros.training.normalization import measure
from flower_vla_ros.training.optimizers import orthogonalised


def test_ranges_are_percentiles_unless_a_dimension_rarely_moves():
    random = np.random.default_rng(0)
    rows = random.uniform(-1, 1, (300_000, 3))
    rows[7, 0] = 5
    rows[:, 1] = 0
    rows[11, 1] = 0.4
    rows[:, 2] *= np.where(np.arange(len(rows)) % 30, 1e-4, 1)
    statistics, rare = measure(plain_spec().actions[:3], np.arange(len(rows)), rows.__getitem__)
    assert rare == ["a1", "a2"]
    assert statistics.low == pytest.approx([-0.98, 0, -1], abs=0.003)
    assert statistics.high == pytest.approx([0.98, 0.4, 1], abs=0.003)


def test_colour_jitter_varies_between_images_and_keeps_their_hue():
    torch.manual_seed(0)
    frames = torch.tensor([200, 40, 40], dtype=torch.uint8).expand(50, 2, 8, 8, 3)
    colours = jitter_colours(frames, 0.4).mean((2, 3)).flatten(0, 1)
    assert colours.std(0).min() > 10
    assert (colours.argmax(1) == 0).all()
    torch.testing.assert_close(jitter_colours(frames, 0), frames.float(), atol=0.3, rtol=0)


def test_a_mask_moves_with_its_image():
    torch.manual_seed(0)
    masks = torch.zeros(20, 2, 16, 16, dtype=torch.uint8)
    masks[..., 5, 9] = 255
    frames, moved = shift(masks[..., None].expand(-1, -1, -1, -1, 3), masks, 0.125)
    assert torch.equal(frames[..., 1], moved)
    assert moved.nonzero()[:, 2].unique().tolist() == [3, 4, 5, 6, 7]


def test_muon_evens_out_the_singular_values():
    values = torch.linalg.svdvals(orthogonalised(torch.randn(3, 16, 48, generator=torch.Generator().manual_seed(0))))
    assert 0.6 < values.min() < values.max() < 1.2


def test_a_longer_position_table_continues_at_the_stored_rates():
    cos, sin = rope_tables(10, 16, theta=1000.0)
    weights = {"a.cos": LazyTensor((10, 8), lambda: cos), "a.sin": LazyTensor((10, 8), lambda: sin)}
    torch.testing.assert_close([longer_rope(name, weights, 50) for name in weights], list(rope_tables(50, 16, 1000.0)))
