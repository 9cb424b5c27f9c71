import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

from fp8lab import Finding, compare, load, vis_close

OFFSETS = [0, 10, 30, 30, 45]


@pytest.fixture
def pair(rng):
    wanted = {name: rng.standard_normal((45, 2, 8)) for name in ("out", "dq")}
    got = {name: x.astype(np.float32) for name, x in wanted.items()}
    got["dq"][[3, 44]] = 0
    return got, wanted


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_a_passing_check_is_silent_and_writes_nothing(pair, capsys):
    assert vis_close(pair[0]["out"], pair[1]["out"]) is None
    assert capsys.readouterr() == ("", "")
    assert names(".") == []


def test_a_failing_check_stands_alone_and_draws_each_failing_sequence(pair):
    with pytest.raises(AssertionError) as raised:
        vis_close(*pair, cu_seqlens=OFFSETS, out_dir="here")
    lines = str(raised.value).strip().splitlines()
    assert [line.split()[0] for line in lines if line[0] != " "] == [
        "FAULT",
        "cause",
        "worst",
        "failing",
        "ok",
        "map",
        "images",
    ]
    assert "dq: sequence 0 (length 10), row 3; sequence 3 (length 15), row 14" in lines[0]
    assert lines[-1].endswith("here")
    images = ["dq.png", "dq.sequence0.png", "dq.sequence3.png", "dq.summary.png"]
    assert names("here") == [*images, "report.html", "report.json", "report.txt"]


def test_many_findings_still_make_a_short_text():
    wanted = {f"t{i}": np.arange(1.0, 40) for i in range(12)}
    report = compare({name: x * (2 + i) for i, (name, x) in enumerate(wanted.items())}, wanted)
    assert len(report.findings) == 12
    assert len(str(report).partition("\nmap")[0].splitlines()) <= 11


def test_each_failing_check_of_a_test_gets_a_folder_of_its_own():
    for _ in range(2):
        with pytest.raises(AssertionError):
            vis_close([1.0], [2.0])
    name = "test_report.test_each_failing_check_of_a_test_gets_a_folder_of_its_own"
    assert names("fp8lab-report") == [name, f"{name}-2"]


def test_a_folder_that_cannot_be_written_does_not_hide_the_verdict():
    Path("file").touch()
    with pytest.raises(AssertionError, match=r"(?s)FAULT.*not written to file"):
        vis_close([1.0], [2.0], out_dir="file")


def test_saving_again_removes_the_old_images_and_nothing_else(pair):
    compare(*pair).save("here")
    Path("here/mine.png").touch()
    compare(pair[1], pair[1]).save("here")
    assert names("here") == ["mine.png", "report.html", "report.json", "report.txt"]


@pytest.mark.parametrize("name", ["report.html", "report.json", "report.txt", "dq.png"])
def test_a_users_own_file_is_never_overwritten(name, pair):
    Path(name).write_text("mine")
    with pytest.raises(FileExistsError, match=name):
        compare(*pair).save(".")
    assert (names("."), Path(name).read_text()) == ([name], "mine")


def test_saved_tensors_outlive_a_later_report(pair):
    compare(*pair).save(".", tensors=True, max_tensors=0)
    compare(pair[1], pair[1]).save(".", tensors=True)
    assert list(load("actual.safetensors")) == ["dq"]


def test_a_failure_to_draw_costs_neither_the_assertion_nor_the_text(pair, monkeypatch):
    monkeypatch.setattr("fp8lab.vis.canvas.Picture.png", lambda self: 1 / 0)
    monkeypatch.setattr("fp8lab.vis.text.heat_map", lambda result: 1 / 0)
    with pytest.raises(AssertionError, match=r"(?s)FAULT.*dq.png could not be drawn: Zero"):
        vis_close(*pair, out_dir="here")
    assert names("here") == ["report.html", "report.json", "report.txt"]


def test_the_worst_tensors_are_drawn_and_the_rest_named():
    report = compare({"a": [1.1], "b": [9.0]}, {"a": [1.0], "b": [1.0]}, atol=0.01)
    assert [path.name for path in report.save(".", max_tensors=1)[3:]] == ["b.png", "b.summary.png"]
    assert (
        "1 more failing tensors need max_tensors=None to be drawn: a"
        in Path("report.html").read_text()
    )


def test_a_finding_of_any_kind_and_place_is_printed_and_drawn(pair):
    report = compare(*pair)
    odd = Finding("$new<kind>", ("dq", "other"), {"tile": [64], "axis 0": [3, 999]}, "here", "why")
    report = replace(report, findings=(odd,))
    assert len(report.save(".")) == 5
    assert "$new<kind>: why" in str(report)
    assert "$new&lt;kind&gt;" in Path("report.html").read_text()


def test_sequences_beyond_the_cap_are_counted(pair):
    paths = compare(*pair, cu_seqlens=OFFSETS).save("here", max_sequences=1)
    assert len([path for path in paths if "sequence" in path.name]) == 1
    assert "1 more failing sequences need" in Path("here/report.txt").read_text()


def test_json_is_strict_and_versioned(pair):
    pair[0]["out"][0, 0, 0] = np.nan
    document = json.loads(compare(*pair, cu_seqlens=OFFSETS).to_json(), parse_constant=pytest.fail)
    assert (document["format"], document["version"]) == ("fp8lab-report", 1)
    assert (document["verdict"], document["ok"]) == ("fault", False)
    assert [finding["kind"] for finding in document["findings"]] == ["nonfinite", "unwritten"]
    assert document["findings"][1]["where"]["sequence"] == [0, 3]
    assert document["tensors"]["dq"]["failing"] == 32


def test_a_failing_report_is_false(pair):
    assert not compare(*pair)
    assert compare(pair[1], pair[1])


def test_names_stay_text():
    name = "../[bold]<b>$\\bad{$\x1b"
    report = compare({name: [1.0], "A": [1.0], "a": [1.0]}, {name: [2.0], "A": [2.0], "a": [2.0]})
    paths = report.save("inside")
    assert names(".") == ["inside"]
    assert len({path.name.lower() for path in paths}) == 9
    assert "<b>" not in report._repr_html_()
    console = Console(file=io.StringIO(), width=200)
    console.print(report)
    assert "../[bold]<b>$\\bad{$\\x1b" in console.file.getvalue()
