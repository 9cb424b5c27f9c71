import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import fp8lab
from fp8lab.cli import main

FAILING = """
import pytest
from fp8lab import vis_close

@pytest.mark.parametrize("name", ["../[b]<i>&$x"])
def test_kernel(name):
    vis_close([1.0], [2.0])
"""
OTHERS = """
def test_passes():
    vis_close([1.0], [1.0])

def test_expects_it():
    with pytest.raises(AssertionError):
        vis_close([0.0], [1.0], atol=2)

@pytest.fixture
def checked():
    vis_close([0.0], [1.0], atol=2)

def test_setup(checked):
    pass
"""


def pytest_in_folder(*arguments):
    env = {
        "PYTHONPATH": str(Path(fp8lab.__file__).parents[1]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    kept = {name: x for name, x in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-p", "fp8lab.pytest_plugin", *arguments]
    return subprocess.run(command, env=kept | env, capture_output=True, text=True)


def test_failures_under_xdist_get_folders_a_summary_junit_and_tensors():
    for folder, text in (("a", FAILING), ("b", FAILING + OTHERS)):
        Path(folder).mkdir()
        Path(folder, "__init__.py").touch()
        Path(folder, "test_same.py").write_text(text)
    done = pytest_in_folder(
        *("-p", "xdist.plugin", "-n2", "--dist=loadfile", "--junitxml=junit.xml"),
        *("--fp8lab-dir=reports", "--fp8lab-save-tensors"),
    )
    assert "2 failed, 2 passed, 1 error" in done.stdout, done.stdout + done.stderr
    assert "check/report.py" not in done.stdout
    assert "check/arrays.py" not in done.stdout

    folders = sorted(Path("reports").iterdir())
    assert [folder.name.startswith("test_same.test_kernel_") for folder in folders] == [True] * 2
    summary = done.stdout.partition("fp8lab reports")[2].partition("short test summary")[0]
    assert all(summary.count(f"{folder}/report.html") == 1 for folder in folders)
    assert "test_kernel[../[b]<i>&$x]" in summary
    assert "test_setup\n  INCONCLUSIVE" in summary
    assert "test_expects_it" not in summary

    listed = ElementTree.parse("junit.xml").iterfind(".//property[@name='fp8lab_report']")
    assert {item.get("value") for item in listed} == {str(folder.absolute()) for folder in folders}
    pair = (str(folders[0] / f"{side}.safetensors") for side in ("actual", "expected"))
    assert main(["diff", *pair, "--no-images"]) == 1


def test_a_run_with_no_check_loads_not_even_numpy_and_writes_nothing():
    Path("test_x.py").write_text("import sys\ndef test(): assert 'numpy' not in sys.modules")
    done = pytest_in_folder("-p", "no:cacheprovider", "-W", "error")
    assert (done.returncode, "fp8lab reports" in done.stdout) == (0, False), done.stdout
    assert not Path("fp8lab-report").exists()


def test_only_the_first_failures_are_drawn_and_only_uncaught_checks_are_listed():
    Path("test_many.py").write_text("""
import pytest
from fp8lab import vis_close

def test_fails_later():
    with pytest.raises(AssertionError):
        vis_close([1.0], [2.0], max_tensors=0)
    assert False

@pytest.mark.parametrize("n", range(3))
def test_many(n):
    vis_close([1.0], [2.0], msg="layer 7")
""")
    done = pytest_in_folder("--fp8lab-max-drawn=1", "-vv")
    ours, _, pytests = done.stdout.partition("fp8lab reports")[2].partition("short test summary")
    assert ("test_fails_later" in ours, ours.count("test_many[")) == (False, 3)
    assert "test_many[2] - AssertionError: layer 7: FAULT (unexplained) out" in pytests
    folders = sorted(Path("fp8lab-report").glob("*test_many_*"))
    assert [(folder / "out.png").exists() for folder in folders] == [True, False, False]
    assert "--fp8lab-max-drawn" in (folders[2] / "report.txt").read_text()
