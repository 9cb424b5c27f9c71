from dataclasses import replace

import numpy as np
import pytest

from fp8lab import reference
from fp8lab.reference import FP8LAB, Rounding, recipe_costs
from tests import oracles
from tests.problems import gaussian


def test_the_total_is_the_error_against_float64_and_the_sites_make_it_up():
    tensors, _ = gaussian(128, 128, dim=64)
    exact = oracles.with_gradients(*tensors, causal=True)
    costs = recipe_costs(*tensors, causal=True)
    assert list(costs) == ["fp8lab", "fp8lab_train", "fa3", "rocm", "cudnn", "mxfp8", "cudnn_mxfp8"]
    assert list(costs["fa3"]) == ["out"]
    for recipe in costs.keys() - {"fa3"}:
        emulated = reference.attention(*tensors, causal=True, recipe=recipe)
        for name, cost in costs[recipe].items():
            wanted = exact[name].numpy()
            error = np.linalg.norm(emulated[name].emulated - wanted) / np.linalg.norm(wanted)
            assert cost.total == pytest.approx(error, rel=0.01)
            assert np.linalg.norm(cost[:5]) == pytest.approx(cost.total, rel=0.2)
            assert (cost.ds > 0) == (name in ("dq", "dk"))
    assert costs["cudnn"]["out"].output > 10 * costs["fp8lab"]["out"].output
    assert f"{costs['rocm']['dk'].total:.2%}" in str(costs)


def test_each_loss_is_put_down_to_its_own_site():
    q, k, v, _ = gaussian(16, 4096, heads=1)[0]
    unscaled = replace(FP8LAB, p_forward=Rounding(scale=2**-6))
    recipes = {"fast": "fa3", "sound": "fp8lab", "unscaled": unscaled}
    costs = {name: x["out"] for name, x in recipe_costs(q, k, v + 2, recipes=recipes).items()}
    assert costs["sound"].total < 0.005
    assert costs["fast"].accumulator == pytest.approx(costs["fast"].total, rel=0.05)
    assert costs["unscaled"].p == pytest.approx(costs["unscaled"].total, rel=0.05)
    assert min(costs["fast"].total, costs["unscaled"].total) > 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipes": []}, "recipes must be one or more"),
        ({"recipes": [FP8LAB, FP8LAB.with_inputs(None)]}, "with different names"),
        ({"recipe": "rocm"}, "recipe_costs takes recipes="),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        recipe_costs(*gaussian(4, 4)[0], **options)
