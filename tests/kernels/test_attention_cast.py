"""Each dtype and head dim compiles to code of its own, which ptxas has been known to get wrong."""

import numpy as np
import pytest
import torch

from fp8lab import reference
from fp8lab.kernels.attn.cast import cast, padded_dim
from fp8lab.kernels.attn.padding import Tokens

ORDER = (
    np.arange(0, 256, 16)[:, None] + [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15]
).ravel()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("dim", [1, 8, 16, 32, 33, 48, 68, 64, 96, 128, 200, 256])
def test_both_copies_hold_the_references_codes_and_zero_padding(dim, dtype, device, rng):
    values = rng.standard_normal((1, 130, 1, dim)) * np.exp(rng.uniform(-8, 2, (130, 1, 1)))
    x = torch.tensor(values).to(device, dtype)
    wanted = np.zeros((256, padded_dim(dim)), np.uint8)
    wanted[:130, :dim] = reference.quantize(x, "e4m3", rule="pow2").codes[0, :, 0]
    for by_token, by_channel in [(True, True), (True, False), (False, True)]:
        got = cast(x, Tokens(None, 130, 1), by_token=by_token, by_channel=by_channel)
        for codes, layout in ((got.by_token, wanted), (got.by_channel, wanted[ORDER].T)):
            if codes is not None:
                np.testing.assert_array_equal(codes.view(torch.uint8).cpu(), layout)
