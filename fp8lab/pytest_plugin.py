"""The pytest plugin. pytest loads it at every start, so it imports nothing that costs time."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from . import running

_SUMMARY, _FOLDER = "fp8lab", "fp8lab_report"
_DIR_HELP = "where failing checks write their reports (default: fp8lab-report)"
_TENSORS_HELP = "also save the tensors of each failing check, for `fp8lab diff` to replay"
_DRAWN_HELP = "how many failing tests of each process get pictures (default: 5; -1 for all)"
_drawn: set[str] = set()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("fp8lab")
    group.addoption("--fp8lab-dir", metavar="DIR", help=_DIR_HELP)
    group.addoption("--fp8lab-save-tensors", action="store_true", help=_TENSORS_HELP)
    group.addoption("--fp8lab-max-drawn", type=int, metavar="N", help=_DRAWN_HELP)
    parser.addini("fp8lab_max_drawn", _DRAWN_HELP, default="5")
    parser.addini("fp8lab_dir", _DIR_HELP)
    parser.addini("fp8lab_save_tensors", _TENSORS_HELP, type="bool", default=False)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """Under xdist's `--dist each` all workers run every test, so each needs its own folders."""
    if node.config.getoption("dist") == "each":
        node.workerinput["fp8lab_worker"] = node.workerinput["workerid"]


# Old-style wrappers, as the plugin is loaded by whatever pytest the user has.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, None]:
    config, outer = item.config, running.test
    most = config.getoption("fp8lab_max_drawn")
    most = int(config.getini("fp8lab_max_drawn")) if most is None else most
    running.test = running.Test(
        item.nodeid,
        _root(config),
        config.getoption("fp8lab_save_tensors") or config.getini("fp8lab_save_tensors"),
        lambda: [other.nodeid for other in item.session.items],
        getattr(config, "workerinput", {}).get("fp8lab_worker", ""),
        may_draw=most < 0 or len(_drawn) < most,
    )
    yield
    running.test = outer


@pytest.hookimpl(hookwrapper=True, tryfirst=True)  # outermost, to see the outcome after xfail
def pytest_runtest_makereport(item: pytest.Item, call: Any) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if running.test is None:
        return
    failures, running.test.failures = running.test.failures, []
    # A check that the test caught, or expected to fail, is not listed.
    raised = list(_with_causes(call.excinfo.value)) if report.failed and call.excinfo else []
    for error, summary, folder in failures:
        if any(error is other for other in raised):
            _drawn.update([item.nodeid] if folder else [])
            found = [(_SUMMARY, summary)]
            if folder:
                found.append((_FOLDER, str(folder)))
            report.user_properties.extend(found)
            item.user_properties.extend(found)  # JUnit XML reads the teardown's copy of these


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    for other in (error.__context__, *getattr(error, "exceptions", ())):
        if isinstance(other, BaseException):
            yield from _with_causes(other)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    lines, seen = [], set()
    for report in (*terminalreporter.getreports("failed"), *terminalreporter.getreports("error")):
        for number, (key, value) in enumerate(getattr(report, "user_properties", ())):
            mark = report.nodeid, number, str(value)
            if key in (_SUMMARY, _FOLDER) and mark not in seen:
                seen.add(mark)
                if key == _SUMMARY:
                    lines += [report.nodeid, f"  {value}"]
                else:
                    lines.append(f"  {_shortened(Path(value) / 'report.html', config)}")
    if lines:
        terminalreporter.section("fp8lab reports")
        for line in lines:
            terminalreporter.write_line(line)


def _root(config: pytest.Config) -> Path | None:
    if given := config.getoption("fp8lab_dir"):
        return config.invocation_params.dir / Path(given).expanduser()
    if given := config.getini("fp8lab_dir"):
        return config.rootpath / Path(given).expanduser()
    return None


def _shortened(path: Path, config: pytest.Config) -> Path:
    start = config.invocation_params.dir
    return path.relative_to(start) if path.is_relative_to(start) else path
