"""Find from a kernel's output what it did with each expert."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...contract.expected import Expected
from ...contract.limits import PART_SIGMAS
from ...numerics.arrays import Array
from .exact import Layer

_COLUMNS, _TOKENS = 128, 4  # of the output, and of each expert, that the fits look at
_LEAST_GAIN = 0.02  # an expert's own casts can give it a smaller one
_LEAST_COSINE = 0.15  # of an expert's term with the sum of as many as 32


def _columns(right: Expected) -> slice:
    return slice(None, None, -(-right.shape[1] // _COLUMNS))


def expert_gains(layer: Layer, right: Expected, actual: Array) -> tuple[Array, Array]:
    """The factor on each expert's terms by least squares, and how far rounding may move it."""
    assert right.noise is not None
    columns, count = _columns(right), len(layer.w1.codes)
    terms = np.zeros((*layer.ids.shape, len(range(right.shape[1])[columns])))
    for route in layer.routes():
        terms[route.tokens, route.slots] = layer.term(route, columns, np.float32)
    noise = right.noise[:, columns]
    error = (actual - right.exact)[:, columns] / noise
    known = np.isfinite(error)
    error, terms = np.where(known, error, 0), np.where(known[:, None], terms / noise[:, None], 0)
    # The terms of a slot with the id -1 are zeros, so they may be added anywhere.
    normal, moments, ids = np.zeros((count, count)), np.zeros(count), layer.ids
    np.add.at(normal, (ids[:, :, None], ids[:, None]), terms @ terms.swapaxes(1, 2))
    np.add.at(moments, ids, np.einsum("tkc,tc->tk", terms, error))
    covariance = np.linalg.pinv(np.nan_to_num(normal))
    slack = np.maximum(PART_SIGMAS * np.sqrt(np.abs(np.diag(covariance))), _LEAST_GAIN)
    return 1 + covariance @ moments, slack


def experts_used(layer: Layer, right: Expected, actual: Array, missing: Array) -> Array:
    """For each expert, the one whose matrices it was run with. Only those marked as `missing` from
    the output are looked for."""
    columns, experts = _columns(right), np.arange(len(missing))
    routes = [route for route in layer.routes() if missing[route.expert]]
    if not routes:
        return experts
    heaviest = [route.tokens[np.argsort(-np.abs(route.weight[:, 0]))[:_TOKENS]] for route in routes]
    tokens, starts = np.concatenate(heaviest), np.cumsum([0, *map(len, heaviest[:-1])])
    probe = replace(routes[0], tokens=tokens, weight=np.ones(()))
    # What is left of each output without the terms of the experts that are not missing.
    left = np.array(actual[:, columns], np.float64)
    for route in layer.routes(np.unique(tokens)):
        if not missing[route.expert]:
            left[route.tokens] -= layer.term(route, columns, np.float32)
    cosines = np.zeros((len(experts), len(tokens)))
    for other in range(len(experts)):
        term = layer.term(replace(probe, expert=other), columns, np.float32)
        sizes = np.linalg.norm(term, axis=1) * np.linalg.norm(left[tokens], axis=1)
        cosines[other] = np.nan_to_num(np.sum(term * left[tokens], 1) / sizes)
    mean = np.add.reduceat(cosines, starts, 1) / list(map(len, heaviest))
    found = mean.max(0) > _LEAST_COSINE
    experts[np.array([route.expert for route in routes])[found]] = mean.argmax(0)[found]
    return experts
