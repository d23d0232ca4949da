import gc
import os

import pytest
import torch
import transformers

from tests.support import harness


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Use a temporary cache for token stores, but the user's cache for downloaded models."""
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    torch.set_num_threads(1)
    gc.freeze()
    transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """Settings for a small model on documents of many lengths, some longer than a sequence."""
    directory = tmp_path_factory.mktemp("inputs")
    lengths = [5, 7, 4, 40, 16, 1, 2, 23, 9, 3, 31, 12, 16, 16, 8, 50, 6, 11, 2, 19]
    return {
        "model.source": str(harness.make_model(directory / "model")),
        "data.train": str(harness.make_data(directory / "data.jsonl", lengths)),
        "data.seq_len": 16,
        "train.steps": 3,
        "train.global_batch": 7,
        "train.precision": "fp32",
    }


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))
