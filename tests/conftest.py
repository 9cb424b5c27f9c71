from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest

import fp8lab
from fp8lab.reference.cores.models import MODELS


@cache
def has_hopper():
    import torch

    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the long tests in the simulator")
    parser.addoption("--core", choices=MODELS, help="simulate this tensor core, even beside a GPU")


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
def device(request):
    """Where kernels run: a Hopper GPU if there is one, or else the simulator."""
    core = request.config.getoption("core")
    on_gpu = has_hopper() and not core
    with nullcontext() if on_gpu else fp8lab.simulate(MODELS[core or "hopper"]):
        yield "cuda" if on_gpu else "cpu"
