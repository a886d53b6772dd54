"""The model that training starts from, widened to fit the data: a FLOWER checkpoint, Florence-2, or new weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import torch
from tokenizers import Tokenizer, models
from torch import Tensor

from flower_vla_ros.common.config_files import read_json
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.flower.checkpoint import PolicyVariant
from flower_vla_ros.models.flower.config import PUBLISHED_HEADS, EncoderConfig, FlowerConfig, TowerConfig, small_config
from flower_vla_ros.models.flower.load import open_own
from flower_vla_ros.models.flower.network import FlowerNetwork
from flower_vla_ros.models.flower.options import Options
from flower_vla_ros.models.flower.text import SPECIAL_TOKENS, word_tokenizer
from flower_vla_ros.models.flower.upstream.convert import USUAL_IMAGE_SIZE, open_florence, open_published
from flower_vla_ros.models.io.hub import locate
from flower_vla_ros.models.io.weights import LazyTensor, Weights
from flower_vla_ros.models.openvla.files import is_openvla
from flower_vla_ros.policy import PolicySpec
from flower_vla_ros.training.settings import Size, TrainSettings

_EMBEDDINGS = "vlm.encoder.embed_tokens.weight"


@dataclass(frozen=True)
class InitialModel:
    config: FlowerConfig
    tokenizer: Tokenizer
    image_size: int
    weights: Weights = field(default_factory=dict)
    entries: Mapping[str, PolicyVariant] = field(default_factory=dict)

    @property
    def heads(self) -> dict[str, int]:
        """The width of each action space that can be trained: the published ones, and any others that it has."""
        return PUBLISHED_HEADS | self.config.action_heads

    @property
    def knows_words_only(self) -> bool:
        return isinstance(self.tokenizer.model, models.WordLevel)

    def with_words(self, prompts: Collection[str]) -> "InitialModel":
        """Adds the words of `prompts` to a word-level vocabulary. Any other tokenizer accepts all text already."""
        if not self.knows_words_only:
            return self
        old = self.tokenizer.get_vocab()
        tokenizer = word_tokenizer([*old.keys() - set(SPECIAL_TOKENS), *prompts])
        if stored := self.weights.get(_EMBEDDINGS):
            # Known words keep their rows, so the new ones go last.
            added = sorted(tokenizer.get_vocab().keys() - old.keys())
            vocabulary = old | {word: index for index, word in enumerate(added, stored.shape[0])}
            tokenizer.model = models.WordLevel(vocabulary, unk_token=SPECIAL_TOKENS[-1])
        rows = max(tokenizer.get_vocab().values()) + 1
        encoder = self.config.encoder.model_copy(update={"vocabulary": max(rows, self.config.encoder.vocabulary)})
        return replace(self, config=self.config.model_copy(update={"encoder": encoder}), tokenizer=tokenizer)


def _from_scratch(size: Size) -> InitialModel:
    words = len(SPECIAL_TOKENS)
    if size == "small":
        stages = {"widths": (32, 64), "depths": (1, 1), "kernels": (8, 3), "strides": (8, 2), "paddings": (0, 1)}
        tower = TowerConfig.model_validate(stages | {"window": 4, "ffn_ratio": 2})
        return InitialModel(small_config(words, tower=tower), word_tokenizer([]), 64)
    if size == "tiny":
        tower = TowerConfig(widths=[32], depths=[1], kernels=[8], strides=[8], paddings=[0], window=4, ffn_ratio=1)
        encoder = EncoderConfig(width=32, heads=2, ffn_width=32, layers=1, max_tokens=512, vocabulary=words)
        sizes = {"width": 32, "heads": 2, "layers": 1, "ffn_width": 64, "adaln_rank": 8}
        return InitialModel(small_config(words, tower=tower, encoder=encoder, **sizes), word_tokenizer([]), 32)
    config = FlowerConfig(encoder=EncoderConfig(vocabulary=words))
    if size == "base":
        tower = TowerConfig(widths=(128, 256, 512, 1024))
        encoder = EncoderConfig(width=768, heads=12, ffn_width=3072, layers=6, vocabulary=words)
        config = FlowerConfig(tower=tower, encoder=encoder, width=768, heads=12, layers=12, ffn_width=2048)
    return InitialModel(config, word_tokenizer([]), USUAL_IMAGE_SIZE)


def open_start(settings: TrainSettings) -> InitialModel:
    if settings.start is None:
        assert settings.size
        return _from_scratch(settings.size)
    source, options = locate(settings.start), Options(preset=settings.preset)
    if is_openvla(source):
        raise FlowerError(f"--from is {settings.start}, an OpenVLA model. Only FLOWER can be fine-tuned here.")
    if own := open_own(source, options):
        image_size = next(iter(own.entries.values())).spec.image_size
        return InitialModel(own.config, own.tokenizer, image_size, own.weights, own.entries)
    description = read_json(path) if (path := source.folder / "config.json").is_file() else None
    if isinstance(description, dict) and description.get("model_type") == "florence2":
        config, tokenizer, weights = open_florence(settings.start)
        return InitialModel(config, tokenizer, USUAL_IMAGE_SIZE, weights)
    model = open_published(source, options)
    checkpoint = model.checkpoint
    return InitialModel(
        checkpoint.config, checkpoint.tokenizer, model.stated_image_size or USUAL_IMAGE_SIZE, checkpoint.weights
    )


def widened(start: InitialModel, specs: Collection[PolicySpec], settings: TrainSettings) -> FlowerConfig:
    config = start.config
    trained = {spec.action_space for spec in specs}
    kept = config.action_heads if any(name.startswith("flow.") for name in start.weights) else ()
    state_widths = dict(config.state_widths)
    for spec in specs:
        if spec.state:
            state_widths[spec.action_space] = max(state_widths.get(spec.action_space, 0), len(spec.state))
    dropout = {"text": settings.text_dropout}
    if settings.token_dropout is not None:
        dropout["token"] = settings.token_dropout
    changes = {
        "action_heads": {space: width for space, width in start.heads.items() if space in trained or space in kept},
        "action_dim": max(config.action_dim, *(start.heads[space] for space in trained)),
        "state_widths": state_widths,
        "max_chunk_length": max(config.max_chunk_length, *(spec.chunk_length for spec in specs)),
        "dropout": config.dropout.model_copy(update=dropout),
        "guidance": settings.guidance,
        "guidance_start": None,
    }
    return config.model_copy(update=changes)


def build_network(config: FlowerConfig, weights: Weights) -> tuple[FlowerNetwork, list[str]]:
    """Returns the network, and the names of the tensors that start untrained.

    A tensor that has grown keeps its old part, and is listed too.
    """
    network, fresh = FlowerNetwork(config), []
    if _EMBEDDINGS not in weights:
        _balance_tokens(network)
    for name, tensor in network.state_dict().items():
        stored = weights.get(name)
        if name.endswith((".cos", ".sin")):
            if stored:
                tensor.copy_(longer_rope(name, weights, len(tensor)))
            continue
        if stored:
            tensor[tuple(map(slice, stored.shape))] = stored.read()
        if not stored or stored.shape != tensor.shape:
            fresh.append(name)
    return network, fresh


def _balance_tokens(network: FlowerNetwork) -> None:
    """Scales the position tables down. At unit size they would dominate the features of an untrained vision tower."""
    with torch.no_grad():
        network.vlm.encoder.embed_positions.weight.mul_(0.3)
        for table in network.vlm.projector.image_position_embed.parameters():
            table.mul_(0.3)


def longer_rope(name: str, weights: Mapping[str, LazyTensor], rows: int) -> Tensor:
    """Continues the stored table at its own rates, which need not be those of `rope_theta`."""
    cos, sin = (weights[name[:-3] + part].read().float() for part in ("cos", "sin"))
    angles = torch.arange(len(cos), rows)[:, None] * torch.atan2(sin[1], cos[1])
    return torch.cat([cos, angles.cos()] if name.endswith("cos") else [sin, angles.sin()])
