import io

import matplotlib.image
import numpy as np
import pytest
from matplotlib.colors import to_rgb

from fp8lab import compare
from fp8lab.vis.images import albums
from fp8lab.vis.layout import shrink
from fp8lab.vis.panels import INF_COLOUR, NAN_COLOUR


def first_picture(*pair, **options):
    return albums(compare(*pair, **options), 0, 1)[0][0].whole


def panel_pixels(picture):
    """The RGB pixels of the reference's, the kernel's and the error's panels."""
    pixels = matplotlib.image.imread(io.BytesIO(picture.png()))[::-1, :, :3]
    boxes = [axes.bbox for axes in picture.figure().axes if axes.images]
    return [pixels[round(b.y0) : round(b.y1), round(b.x0) : round(b.x1)] for b in boxes]


def count(pixels, colour):
    return int((np.abs(pixels - to_rgb(colour)).max(-1) < 0.01).sum())


def test_shrinking_keeps_the_largest_magnitude_and_nan():
    x = np.array([[1, -5, 2, np.nan, 7], [3, 4, np.inf, 0, -1], [0, 0, 0, 0, -np.inf]])
    small = shrink(x, (2, 2))
    np.testing.assert_array_equal(small, [[-5, np.nan, 7], [0, 0, -np.inf]])


@pytest.mark.parametrize("index", [(0, 0, 0), (4000, 3, 17), (5002, 7, 63)])
def test_one_bad_element_in_millions_is_visible(index, rng):
    exact = rng.standard_normal((5003, 8, 64), np.float32)
    actual = exact.copy()
    actual[index] += 1
    error = panel_pixels(first_picture(actual, exact, layout="thd"))[2]
    assert ((error[..., 0] > 0.4) & (error[..., 1] < 0.1) & (error[..., 2] < 0.2)).sum() >= 4


def test_nan_and_inf_have_colours_of_their_own(rng):
    exact = rng.standard_normal((2000, 300))
    actual = exact.copy()
    actual[100, 100], actual[1500, 200] = np.nan, -np.inf
    reference, kernel, error = panel_pixels(first_picture(actual, exact))
    for colour in (NAN_COLOUR, INF_COLOUR):
        assert count(reference, colour) == 0
        assert count(kernel, colour) >= 4
        assert count(error, colour) >= 4


def test_cells_are_not_blended_whatever_the_users_settings():
    exact = np.array([[1.0, -1.0], [0.5, 0.0]])
    with matplotlib.rc_context({"image.interpolation": "bicubic", "savefig.bbox": "tight"}):
        picture = first_picture(exact + 1, exact)
        png = picture.png()
    assert png == picture.png()
    assert len(np.unique(panel_pixels(picture)[0].reshape(-1, 3), axis=0)) == 4


def test_sequences_are_marked_with_their_lengths(rng):
    exact = rng.standard_normal((100, 2, 4))
    figure = first_picture(exact * 2, exact, cu_seqlens=[0, 30, 100]).figure()
    panels = [axes for axes in figure.axes if axes.images]
    labels = [label.get_text() for label in panels[0].child_axes[0].get_xticklabels()]
    assert labels == ["sequence 0\nlength 30", "sequence 1\nlength 70"]
    lines = [[x[0, 0] for each in axes.collections for x in each.get_segments()] for axes in panels]
    assert all(29.5 in starts for starts in lines)
    assert len(figure.axes) == 6  # each panel has a colour bar


@pytest.mark.parametrize("shape", [(), (7,), (2, 3, 4, 5, 6)])
@pytest.mark.parametrize("wrong", [np.nan, 1e300])
def test_any_rank_and_any_values_can_be_drawn(shape, wrong):
    (album,), _ = albums(compare(np.full(shape, wrong), np.zeros(shape)), 0, 1)
    assert all(picture.png().startswith(b"\x89PNG") for picture in album.pictures)
