import sys

import numpy as np
import pytest

from fp8lab import compare
from fp8lab.reference import Expected
from fp8lab.vis.heat import heat_map
from fp8lab.vis.images import albums
from fp8lab.vis.summary import errors_along_axes, histogram_counts


@pytest.fixture
def report(rng):
    """Rows 64 to 69 of sequence 2 are wrong in head 1."""
    exact = rng.standard_normal((200, 3, 8))
    actual = exact + 1e-3 * rng.standard_normal(exact.shape)
    actual[194:, 1] += 0.2
    return compare(actual, Expected(exact, noise=1e-3, segments=[0, 130, 130, 200]))


def test_the_overview_marks_the_sequence_and_head(report):
    overview = albums(report, 0, 1)[0][0].summary.figure().axes[0]
    assert [label.get_text() for label in overview.get_xticklabels()] == ["0", "2"]
    assert [text.get_position() for text in overview.texts if "*" in text.get_text()] == [(1, 1)]
    assert (
        "matplotlib.pyplot" not in sys.modules or not sys.modules["matplotlib.pyplot"].get_fignums()
    )


def test_profiles_count_rows_from_the_start_of_their_sequence(report):
    failing = {
        p.title.split(" (")[0]: np.flatnonzero(p.failing)
        for p in errors_along_axes(report.tensors["out"])
    }
    assert failing["token"].tolist() == list(range(194, 200))
    assert failing["row within the sequence"].tolist() == list(range(64, 70))
    assert failing["head"].tolist() == [1]


def test_tile_edges_are_drawn_at_the_given_size(report):
    figure = albums(report, 0, 1, tile=48)[0][0].summary.figure()
    (axes,) = (a for a in figure.axes if a.get_xlabel().startswith("row within"))
    assert [line[0, 0] for line in axes.collections[0].get_segments()] == [-0.5, 47.5, 95.5]


def test_the_histogram_counts_every_judged_element_once(report):
    found = histogram_counts(report.tensors["out"])
    assert (found.sum(), found[len(found) // 2 :].sum()) == (200 * 3 * 8, 6 * 8)
    half = compare([np.nan, 5, 1], Expected([1.0, 1, 1], valid=[1, 0, 1])).tensors["out"]
    assert histogram_counts(half)[[0, -1]].tolist() == [1, 1]


def test_the_finding_is_boxed_and_named(report):
    (album,), _ = albums(report, None, 1)
    for picture, rows in ((album.whole, (194, 199)), (album.parts[0], (64, 69))):
        error = [axes for axes in picture.figure().axes if axes.images][2]
        (box,) = (patch.get_bbox() for patch in error.patches)
        assert rows[0] - 2 < box.x0 < rows[0] < rows[1] < box.x1 < rows[1] + 2
        assert 6 < box.y0 < 8 < 15 < box.y1 < 17
        assert [text.get_text() for text in error.texts] == [
            f"finding 1: {report.findings[0].kind}"
        ]


def test_the_heat_map_needs_neither_colour_nor_unicode(report):
    key, *rows, axis = heat_map(report.tensors["out"])
    assert [row.count("X") > 0 for row in rows] == [False, True, False]
    assert rows[1].startswith("head 1 |..")
    assert rows[1].endswith("X|")
    assert "X off by 10+ times what rounding explains" in key
    assert "before each sequence" in axis
    assert str(report).isascii()
    assert max(map(len, rows)) <= 70
