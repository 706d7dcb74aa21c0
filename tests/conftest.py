import os
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDAD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """The folder with `oasis1`, `covid-cxr` and `t1`."""
    if "FEDAD_TEST_DATA" not in os.environ:
        pytest.skip("FEDAD_TEST_DATA does not name a folder of real data")
    return Path(os.environ["FEDAD_TEST_DATA"]).resolve()
