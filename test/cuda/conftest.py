import gc
import logging

import pytest
import torch
from support import null_gpu


@pytest.fixture(autouse=True)
def _fresh_gpu():
    """On the stand-in, each test starts with an empty log and with none of an earlier test's memory."""
    if null_gpu.CARD:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        null_gpu.events()


@pytest.fixture
def warnings(caplog):
    """Gives the product's warnings so far."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name.startswith("flower_vla_ros") and record.levelno >= logging.WARNING
    ]


@pytest.fixture(scope="session")
def full_flower(tmp_path_factory):
    from flower_vla_ros.models.flower import random_weights

    return null_gpu.write_hollow_checkpoint(random_weights, tmp_path_factory.mktemp("flower"), "calvin")
