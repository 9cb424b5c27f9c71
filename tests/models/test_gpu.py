"""`compare_models` with a converted model on the device that its kernels run on."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from fp8lab import compare_models, kernels


@pytest.mark.long
@pytest.mark.parametrize("reference_stays_on_cpu", [False, True])
def test_a_converted_model_passes_and_a_wrong_layer_is_named(device, reference_stays_on_cpu):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 64), nn.RMSNorm(64))
    model = kernels.convert(deepcopy(reference).to(device, torch.bfloat16), "rowwise")
    home = "cpu" if reference_stays_on_cpu else device
    x, dout = torch.randn(2, 48, 64).to(home)
    compare_models(reference.to(home), model, x, dout=dout).check()
    model[2].register_forward_hook(lambda module, args, out: out * 1.05)
    assert compare_models(reference, model, x).first_wrong == "2"
