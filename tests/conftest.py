import gc
import os
import sys

import hypothesis
import pytest

# Before any library reads them: nothing is downloaded, no cloud metadata is looked up, and workers share two cores.
os.environ |= {"HF_HUB_OFFLINE": "1", "AWS_EC2_METADATA_DISABLED": "true", "OMP_NUM_THREADS": "1"}

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _own_user_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("user-cache"))


@pytest.fixture(autouse=True)
def _same_random_tensors_every_time():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


def pytest_collection_finish():
    gc.freeze()  # the libraries are loaded by now, and going through their objects takes a second each time


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that neither worker is left with one at the end."""
    items.sort(key=lambda item: item.path.parent.name != "parallel")


@pytest.fixture
def ltx2():
    """The module of LTX-2's miniatures. Importing it without the extra `ltx2` skips a test, or else its whole file."""
    from tests.miniatures import ltx2

    return ltx2
