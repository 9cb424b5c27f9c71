from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import torch

from fp8lab import reference, vis_tensors
from fp8lab.check.pairing import Options
from fp8lab.check.viewing import views_of
from fp8lab.vis.canvas import ORANGE
from fp8lab.vis.tensors import tensor_picture
from tests.vis.test_images import count


def test_the_fp8_view_shows_one_clipped_element_the_flushed_ones_and_the_scales(rng):
    x = rng.uniform(1, 1.5, (300, 1024))
    x[200, 700], x[7, 3] = 500 * 2.0**20, 1e-9
    cast = reference.quantize(x, "e4m3", block=32, rule="mx_floor")
    (view,) = views_of({"w": cast}, {"w": x}, lambda name: Options(None, None, None, None))
    assert "1 clipped, 32 flushed" in view.range_words()
    assert view.facts()["clipped"] == round(reference.cast_statistics(x, cast).clipped * x.size)
    _, codes, scales = (
        a.images[0].get_array() / 255 for a in tensor_picture(view).figure().axes if a.images
    )
    assert (count(codes[..., :3], ORANGE), count(codes[..., :3], "black")) == (1, 16)
    assert count(scales[..., :3], matplotlib.colormaps["viridis"](1.0)) == 16


def test_any_tensors_are_listed_and_the_suspect_ones_drawn_first():
    tensors = {
        "fine": torch.ones(2, 3, 4, 5, 6, dtype=torch.bfloat16),
        "empty": np.ones((0, 3)),
        "ids": np.arange(5),
        "../$\\bad{$<b>": torch.tensor([torch.nan, 0]).to(torch.float8_e5m2),
    }
    gallery = vis_tensors(tensors, out_dir="here", max_tensors=2)
    assert list(gallery.paths) == ["../$\\bad{$<b>", "fine"]
    assert sorted(Path().rglob("*.png")) == sorted(gallery.paths.values())
    assert all(name in str(gallery) for name in tensors)
    assert "1 more are drawn" in str(gallery)
    assert "<b>" not in gallery._repr_html_()


def test_only_our_own_images_are_replaced():
    (path,) = vis_tensors(0.0, out_dir=".").paths.values()
    first = path.read_bytes()
    assert vis_tensors(0.0, out_dir=".").paths["out"].read_bytes() == first
    matplotlib.image.imsave(path, np.eye(2))
    with pytest.raises(FileExistsError, match="fp8lab did not write it"):
        vis_tensors(0.0, out_dir=".")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"originals": np.ones(3)}, "originals must be of the FP8 tensors"),
        ({"layout": "bshd"}, r"tensors\['out'\] must have shape"),
        ({"max_tensors": -1}, "max_tensors must be"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        vis_tensors(np.ones(3), **options)
