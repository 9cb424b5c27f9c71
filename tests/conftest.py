from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest

import fp8lab


@cache
def has_hopper():
    import torch

    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the long tests in the simulator")


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not (has_hopper() or item.config.getoption("long")):
        pytest.skip("needs a Hopper GPU, or --long")
    if item.get_closest_marker("gpu") and not has_hopper():
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    """Failing checks write their images under the current folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def device():
    """Where kernels run: a Hopper GPU if there is one, or else the simulator."""
    with nullcontext() if has_hopper() else fp8lab.simulate():
        yield "cuda" if has_hopper() else "cpu"
