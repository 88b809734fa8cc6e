import os

import pytest
import torch

from tests.support import tiny

torch.set_num_threads(1)  # tests run side by side, where its threads would spin against each other
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random Llama with 5 layers, 4 heads, 2 KV heads and a byte-level tokenizer."""
    folder = tmp_path_factory.mktemp("tiny")
    tiny.save_llama(folder)
    tiny.byte_level_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_judge(tiny_model):
    return tiny.Judge(tiny_model)
