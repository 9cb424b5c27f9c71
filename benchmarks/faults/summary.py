"""Print what the runs add up to."""

from collections import Counter
from statistics import median

from .catalogue import FAULTS
from .rules import HOME, PEERS

_KINDS = {entry.name: entry.kinds for entry in FAULTS}
_SYMPTOMS = ("nonfinite", "unwritten")  # They say what is in the tensor, and claim no cause.


def naming(run):
    """How a fault was named: missed, race, right, unexplained, symptom or wrong.

    One comparison cannot see that a result moves between runs, so a race only has to be caught.
    """
    if not run.alarm:
        return "missed"
    if "nondeterministic" in _KINDS[run.name]:
        return "race"
    if run.kind in _KINDS[run.name]:
        return "right"
    if run.kind in (None, "unexplained"):
        return "unexplained"
    return "symptom" if run.kind in _SYMPTOMS else "wrong"


def _share(count, total):
    return f"{count} of {total} ({count / max(total, 1):.1%})"


def _print_rules(title, sound, faulty, peers):
    if not (sound or faulty):
        return
    rows = {"fp8lab": [[run.alarm for run in runs] for runs in (sound, faulty)]}
    for peer in peers:
        rows[peer] = [[peer not in run.passed for run in runs] for runs in (sound, faulty)]
    print(f"\n{title:18}{'false alarms':26}faults caught")
    for name, columns in rows.items():
        alarms, caught = (_share(sum(column), len(column)) for column in columns)
        print(f"  {name:16}{alarms:26}{caught}")


def _print_operations(sound, faulty):
    print(f"\n{'':20}{'false alarms':24}{'faults caught':24}{'named rightly':24}a wrong cause")
    for operation in dict.fromkeys(run.operation for run in (*sound, *faulty)):
        alarms = [run.alarm for run in sound if run.operation == operation]
        named = Counter(naming(run) for run in faulty if run.operation == operation)
        nameable = named.total() - named["race"]
        shares = (
            _share(sum(alarms), len(alarms)),
            _share(named.total() - named["missed"], named.total()),
            _share(named["right"], nameable),
            _share(named["wrong"], nameable),
        )
        print(f"{operation:20}" + "".join(f"{share:24}" for share in shares).rstrip())


def _print_naming(faulty):
    named = Counter(naming(run) for run in faulty if "nondeterministic" not in _KINDS[run.name])
    columns = {
        "right": named["right"],
        "unexplained": named["unexplained"],
        "a symptom alone": named["symptom"],
        "a wrong cause": named["wrong"],
    }
    print("\nfp8lab's first finding, races aside")
    print("".join(f"{title:24}" for title in columns).rstrip())
    print("".join(f"{_share(count, named.total()):24}" for count in columns.values()).rstrip())
    if timed := [run for run in faulty if run.slowdown]:
        worst = max(timed, key=lambda run: run.slowdown)
        quick = sum(run.slowdown <= 5 for run in timed) / len(timed)
        print(
            f"\nCPU time of a failing check over a passing one: median "
            f"{median(run.slowdown for run in timed):.1f}, at most 5 in "
            f"{quick:.1%}, largest {worst.slowdown:.1f} "
            f"({worst.name}, seed {worst.seed})"
        )
        if slow := [run.seconds for run in timed if run.slowdown > 5]:
            print(f"Those over 5 take {median(slow):.2f} s in the median, {max(slow):.2f} at most")


def print_faults(runs):
    """For each fault, its labels and the first findings of the runs that count."""
    for name, kinds in _KINDS.items():
        if own := [run for run in runs if run.name == name]:
            found = Counter(run.kind if run.alarm else "MISSED" for run in own if run.counts)
            text = ", ".join(f"{kind} {count}" for kind, count in found.most_common())
            print(f"{name:47}{' or '.join(kinds):34}{found.total():3}/{len(own):<4}{text}")
    print()


def print_wrong_reports(runs):
    for run in runs:
        faulty = run.name in _KINDS
        if run.counts and (naming(run) not in ("right", "race") if faulty else run.alarm):
            print(f"--- {run.name}, seed {run.seed}: {run.verdict}\n{run.report}\n")


def print_summary(runs):
    sound = [run for run in runs if run.name not in _KINDS]
    faulty = [run for run in runs if run.name in _KINDS and run.counts]
    for run in runs:
        if run.verdict == "crash":
            print(f"crash: {run.name}, seed {run.seed}: {run.report.splitlines()[-1]}")
        elif run.alarm and run.name not in _KINDS:
            print(f"false alarm: {run.name}, seed {run.seed}")
    print(
        f"{len(sound)} sound runs; {len(runs) - len(sound)} faulty runs, of which {len(faulty)} "
        f"change the output by more than its noise"
    )
    _print_rules("all operations", sound, faulty, PEERS)
    for title, (operations, peers) in HOME.items():
        own = ([r for r in runs if r.operation in operations] for runs in (sound, faulty))
        _print_rules(f"{title} alone", *own, peers)
    _print_operations(sound, faulty)
    _print_naming(faulty)
