"""Time on the device, from CUPTI's record of every kernel, which sees torch's and JAX's alike."""

import math
import statistics
import time
from collections import Counter
from typing import NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile


class Timing(NamedTuple):
    """Milliseconds a call. `device` sums all that ran on the GPU, as the mean of two rounds that
    are `spread` apart, and `kernels` splits it by name."""

    device: float
    spread: float
    kernels: Counter


def _burst(entry, calls):
    start = time.perf_counter()
    for _ in range(calls):
        results = entry.run()
    entry.wait(results)
    return (time.perf_counter() - start) * 1e3 / calls


def from_python(entries, milliseconds, rounds=5):
    """Milliseconds a call by the host's clock, with calls back to back: the median of some rounds,
    in which the entries take turns."""
    for entry in entries.values():
        _burst(entry, 3)  # the third call of a shape is the first that is replayed
    calls = {key: math.ceil(milliseconds / _burst(entry, 4)) for key, entry in entries.items()}
    found = [{key: _burst(x, calls[key]) for key, x in entries.items()} for _ in range(rounds)]
    return {key: statistics.median(times[key] for times in found) for key in entries}


def _graphed(entry):
    """So that a slow host cannot let the GPU cool between calls. JAX's call is compiled already."""
    if not entry.graphed:
        return entry
    _burst(entry, 2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        entry.run()
    return entry._replace(run=graph.replay)


def _mark():
    torch.cuda._sleep(1)
    torch.cuda.synchronize()


def _between_marks(profiler):
    """Milliseconds by kernel, after each mark."""
    events = profiler.profiler.kineto_results.events()
    found = []
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.device_type() != DeviceType.CUDA:
            continue
        if "spin_kernel" in event.name():
            found.append(Counter())
        elif found:
            found[-1][event.name()] += event.duration_ns() / 1e6
    return found


def timings(entries, milliseconds):
    """A `Timing` for each. Hopper slows its clock under a lasting load, so each runs for
    `milliseconds` to let that settle, and then as long again on the record. The second round takes
    them in reverse order."""
    graphs = {key: _graphed(entry) for key, entry in entries.items()}
    calls = {key: math.ceil(milliseconds / _burst(entry, 2)) for key, entry in graphs.items()}
    order = [*entries, *reversed(entries)]
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for key in order:
            for _ in ("settle", "record"):
                _mark()
                _burst(graphs[key], calls[key])
    bursts = _between_marks(profiler)[1::2]
    if len(bursts) != len(order) or not all(bursts):
        raise RuntimeError("the profiler's record of the GPU is incomplete")
    found = {}
    for key, one, other in zip(entries, bursts, reversed(bursts), strict=False):
        kernels = Counter({name: ms / (2 * calls[key]) for name, ms in (one + other).items()})
        spread = abs(one.total() - other.total()) / calls[key]
        found[key] = Timing(kernels.total(), spread, kernels)
    return found
