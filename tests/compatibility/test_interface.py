"""Every call that worked with the release still does. Additions are allowed."""

import json
from pathlib import Path

import pytest

import fp8lab

from .interface import describe, parameters

STORED = Path(__file__).parent / "stored"
RELEASED = json.loads((STORED / "interface.json").read_text("utf-8"))


def breaks(released, today):
    """The ways in which today's description of one name fails a user of the released one."""
    if "parameters" in released:
        if "parameters" not in today:
            yield "it is no longer callable"
        else:
            yield from broken_calls(released["parameters"], today["parameters"])
    for key in ("types", "choices"):
        for lost in set(released.get(key, ())) - set(today.get(key, ())):
            if key == "types" or "choices" in today:  # a flag with no choices takes any value
                yield f"{lost} is no longer among its {key}"
    for key in ("nargs", "default"):
        if key in released and today.get(key) != released[key]:
            yield f"its {key} was {released[key]} and is {today.get(key)}"
    for name in set(today.get("required", ())) - set(released.get("required", ())):
        yield f"{name} is now required"


def broken_calls(released, today):
    old_positional, old_keywords = positional(released), by_keyword(released)
    new_positional, new_keywords = positional(today), by_keyword(today)
    for kind in ("var_positional", "var_keyword"):
        if kind in released and kind not in today:
            yield f"*{released[kind][0]} is gone"
    if "var_positional" in released and len(new_positional) > len(old_positional):
        yield "a new positional parameter takes what went to *args"
    for position, name in enumerate(old_positional):
        if list(new_positional)[position : position + 1] != [name]:
            yield f"{name} is no longer at position {position}"
    for name in old_keywords.keys() - new_keywords.keys():
        yield f"{name} is no longer a keyword"
    old_defaults = old_positional | old_keywords
    for name, default in (new_positional | new_keywords).items():
        if name not in old_defaults and not default:
            yield f"{name} is new and required"
        elif old_defaults.get(name) and default != old_defaults[name]:
            yield f"the default of {name} was {old_defaults[name]} and is {default or 'gone'}"


def positional(by_kind):
    return defaults(by_kind, "positional_only", "positional_or_keyword")


def by_keyword(by_kind):
    return defaults(by_kind, "positional_or_keyword", "keyword_only")


def defaults(by_kind, *kinds):
    """By name, in order. A required parameter's default is the empty string."""
    written = (text.partition("=") for kind in kinds for text in by_kind.get(kind, ()))
    return {name: default for name, _, default in written}


def test_nothing_that_was_released_is_broken():
    today = describe(STORED / "capture.safetensors")
    problems = [f"{name} is gone" for name in RELEASED if name not in today]
    for name in RELEASED.keys() & today.keys():
        problems += [f"{name}: {problem}" for problem in breaks(RELEASED[name], today[name])]
    assert not problems, "\n".join(sorted(problems))


def test_the_limits_of_a_sweep_keep_their_names():
    """The signature shows only `**limits`, and takes a name that it does not know for an option."""
    limits = {
        "skip": "backward",
        "also": "softcap",
        "max_length": 32,
        "multiple_of": 8,
        "dims": 16,
        "device": "numpy",
        "dtype": "float16",
        "input_format": "e5m2",
        "quantized": True,
        "seed": 1,
        "count": 0,
        "repeats": 2,
        "grad": "returned",
        "outputs": ("out",),
        "recipe": "generic",
    }
    cases = fp8lab.sweep_cases(fp8lab.reference.attention, **limits, causal=True)
    assert cases
    assert all(case.options == {"causal": True} for case in cases)


@pytest.mark.parametrize(
    ("today", "message"),
    [
        (lambda a, b=1, *, c=2, **rest: None, None),
        (lambda a=0, b=1, new=3, *, newer=4, c=2, **rest: None, None),
        (lambda a, b=1, c=2, **rest: None, None),
        (lambda x, b=1, *, c=2, **rest: None, "a is no longer at position 0"),
        (lambda a, new=3, b=1, *, c=2, **rest: None, "b is no longer at position 1"),
        (lambda a, *, b=1, c=2, **rest: None, "b is no longer at position 1"),
        (lambda a, /, b=1, *, c=2, **rest: None, "a is no longer a keyword"),
        (lambda a, b=1, **rest: None, "c is no longer a keyword"),
        (lambda a, b=1, *, c=3, **rest: None, "the default of c was 2 and is 3"),
        (lambda a, b, *, c=2, **rest: None, "the default of b was 1 and is gone"),
        (lambda a, b=1, *, c=2, new, **rest: None, "new is new and required"),
        (lambda a, b=1, *, c=2: None, "*rest is gone"),
    ],
)
def test_additions_pass_and_each_kind_of_break_is_noticed(today, message):
    released = parameters(lambda a, b=1, *, c=2, **rest: None)
    assert next(broken_calls(released, parameters(today)), None) == message
