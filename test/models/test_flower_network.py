"""What fine-tuning needs of the network."""

from dataclasses import replace

import pytest
import torch
from support.checkpoints import generated_network, tiny_config
from torch.testing import assert_close
from transformers.models.florence2 import modeling_florence2 as florence

from flower_vla_ros.models.attention import attend, hiding
from flower_vla_ros.models.flower.config import NO_DROPOUT, Dropouts, small_config
from flower_vla_ros.models.flower.flow import FlowConditioning
from flower_vla_ros.models.flower.network import FlowerNetwork, sample_times
from flower_vla_ros.models.flower.tower import ChannelAttention, TowerBlock, WindowAttention


@pytest.fixture
def batch():
    torch.manual_seed(0)
    observed = torch.randint(256, (3, 2, 32, 32, 3)).byte(), torch.randint(20, (3, 6)), torch.ones(3, 6)
    valid = (torch.arange(16) < torch.tensor([[7], [14], [6]])).float()
    spaces = ("eef_delta", "bimanual_nav", "joint_single")
    return (
        observed,
        FlowConditioning(spaces, torch.tensor([5.0, 50, 10]), valid, torch.randn(3, 14)),
        torch.rand(3, 8, 16),
    )


def network_with(**changes):
    return generated_network(tiny_config(20, state_widths={"eef_delta": 8, "bimanual_nav": 14}, **changes))


@pytest.mark.parametrize("changes", [{}, {"pooled_context": "mean"}, {"pooled_context": "readout", "variant": "pret"}])
def test_several_noise_draws_equal_a_repeated_batch(batch, changes):
    (observed, conditions, target), network = batch, network_with(**changes)
    times, noise = torch.rand(3, 2), torch.randn(6, 8, 16)
    repeated = network.vlm(*(part.repeat_interleave(2, 0) for part in observed))
    expected = network.loss(
        repeated, conditions.each_repeated(2), target.repeat_interleave(2, 0), times.flatten(), noise
    )
    assert_close(network.loss(network.vlm(*observed), conditions, target, times, noise), expected)


def test_invalid_columns_and_steps_carry_no_loss(batch):
    (observed, conditions, target), network = batch, network_with()
    steps, times, noise = (torch.arange(8) < 5).float().expand(3, -1), torch.rand(3), torch.randn(3, 8, 16)
    spoiled = target + 9 * (1 - conditions.valid[:, None] * steps[..., None])
    encoded = network.vlm(*observed)
    expected = network.loss(encoded, conditions, target[:, :5], times, noise[:, :5])
    assert_close(network.loss(encoded, conditions, spoiled, times, noise, steps), expected)


def test_checkpointing_changes_no_gradient_and_every_weight_gets_one(batch):
    (observed, conditions, target), network = batch, network_with(dropout=Dropouts(tower_path=0)).train()
    gradients = []
    for enabled in (False, True):
        torch.manual_seed(1)
        network.set_gradient_checkpointing(enabled)
        loss = network.loss(network.vlm(*observed), conditions, target, torch.rand(3))
        gradients.append(torch.autograd.grad(loss, list(network.parameters())))
    assert_close(*gradients)


@pytest.mark.parametrize("name", Dropouts.model_fields)
def test_each_dropout_acts_in_training_only(batch, name):
    observed, conditions, target = batch
    network, plain = network_with(dropout=NO_DROPOUT.model_copy(update={name: 0.9})), network_with()

    def actions(model):
        return model.sample(model.vlm(*observed), conditions, target)

    assert torch.equal(actions(network), actions(plain))
    assert not torch.equal(actions(network.train()), actions(plain))


def test_text_dropout_and_guidance_blank_the_same_rows(batch):
    network = network_with(dropout=NO_DROPOUT.model_copy(update={"text": 0.9999}))
    encoded = network.vlm(*batch[0])
    assert (encoded.images, encoded.text_start) == (slice(0, 10), 11)
    assert torch.equal(network.train().vlm(*batch[0]).features, encoded.and_without_text(None).features[3:])


def test_only_an_action_space_with_an_encoder_reads_the_state(batch):
    (observed, conditions, noise), network = batch, network_with()
    encoded = network.vlm(*observed)
    change = network.sample(encoded, conditions, noise) - network.sample(
        encoded, replace(conditions, state=None), noise
    )
    assert change.flatten(1).any(1).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("sampler", "mean", "spread"), [("uniform", 0.5, 0.289), ("ln", 0.5, 0.208), ("pi_zero", 0.6, 0.262)]
)
def test_time_samplers_have_their_distributions(sampler, mean, spread):
    torch.manual_seed(0)
    times = sample_times(sampler, 20000)
    assert (times.mean(), times.std()) == pytest.approx((mean, spread), abs=0.01)
    assert 0 <= times.min() <= times.max() < 1


def test_the_small_size_has_about_a_million_parameters():
    config = small_config(40)
    assert config.tower.grid_side(64) == 4
    assert 0.9e6 < sum(parameter.numel() for parameter in FlowerNetwork(config).parameters()) < 1.3e6


def assert_same_with_gradients(ours, native, cells, as_native=lambda cells: cells):
    native.load_state_dict(ours.state_dict())
    results = []
    for module, given in ((ours, cells), (native, as_native(cells))):
        mixed = module.double()(given)
        gradients = torch.autograd.grad(mixed.square().sum(), list(module.parameters()))
        results.append((as_native(mixed) if module is ours else mixed, gradients))
    assert_close(*results, rtol=1e-5, atol=1e-6)


def vision_config(**changes):
    sizes = {"embed_dim": [16], "num_heads": [2], "num_groups": [2], "window_size": 12}
    return florence.Florence2VisionConfig(**sizes | changes, attn_implementation="eager")


@pytest.mark.parametrize("grid", [(4, 4), (7, 7), (12, 12), (14, 14), (13, 15), (24, 12), (28, 28)])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_window_attention_and_its_gradients_equal_those_of_transformers(grid, as_on_a_gpu, request):
    if as_on_a_gpu:
        request.getfixturevalue("stand_in_cuda")
    ours, native = WindowAttention(vision_config(), 0), florence.Florence2VisionWindowAttention(vision_config(), 0)
    assert_same_with_gradients(ours, native, torch.randn(2, *grid, 16).double())


@pytest.mark.parametrize("frames", [1, 2])
def test_a_tower_block_and_its_gradients_equal_those_of_transformers(frames):
    config, grid = vision_config(window_size=4), torch.randn(frames, 6, 5, 16).double()
    ours, native = TowerBlock(config, 0, 0, 0), florence.Florence2VisionBlock(config, 0, 0, 0)
    assert_same_with_gradients(ours, native, grid, lambda cells: cells.permute(0, 3, 1, 2))


@torch.no_grad()
def test_channel_attention_keeps_its_large_logits_precise_in_bfloat16():
    torch.manual_seed(0)
    attention = ChannelAttention(vision_config(), 0)
    # Cells that are alike give logits near 200, where bfloat16's steps are 1 apart.
    attention.qkv.weight.mul_(0.2)
    attention.qkv.bias.copy_(torch.cat([2 + 0.01 * torch.randn(32), torch.randn(16)]))
    cells = torch.randn(1, 3136, 16).bfloat16()
    found = attention.bfloat16()(cells)
    assert_close(found.float(), attention.float()(cells.float()), rtol=0, atol=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_finite_mask_gives_exactly_what_minus_infinity_does(dtype):
    query, key, value = (8 * torch.randn(3, 2, 4, 50, 16)).to(dtype)
    hidden = torch.rand(2, 1, 1, 50) < 0.5
    bias = hiding(hidden, dtype)
    assert bias.isfinite().all()
    assert bias.stride(0) % 8 == 0
    assert torch.equal(attend(query, key, value, bias), attend(query, key, value, (~hidden).to(dtype).log()))


@torch.no_grad()
def test_attention_by_products_on_the_cpu_equals_the_fused_one():
    torch.manual_seed(0)
    (query, key, value), bias = torch.randn(3, 2, 4, 50, 32).bfloat16(), torch.randn(2, 1, 1, 50).bfloat16()
    expected = torch.nn.functional.scaled_dot_product_attention(*(part.float() for part in (query, key, value, bias)))
    assert_close(attend(query, key, value, bias).float(), expected, rtol=0, atol=0.02)
