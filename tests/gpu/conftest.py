import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def _a_gpu():
    if not torch.cuda.is_available():
        pytest.fail("These tests need a GPU, and torch finds none.")
    gc.collect()  # an earlier test's network may still hold memory
