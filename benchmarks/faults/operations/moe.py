"""A mixture of experts in numpy, laid out as vLLM's is, with its faults."""

from dataclasses import replace
from functools import partial

import numpy as np

from ..entry import Entry
from ..numerics import DTYPES, F32, rounded
from ..oracles import Truth
from ..problems import Problem, _matrix, _pick
from ..quantize import quantize
from ..scales import dequantized, descales, values
from .fused_casts import GPT_OSS, gated, rounding_to

_BLOCKS = {"block": (128, 128), "row": -1, "tensor": (-1, -1)}


def _as_fp8(x, w, rule, fault=None):
    """x after a cast whose blocks go with those of the weights `w`."""
    block = {(128, 128): 128, (-1,): -1}.get(w.block)
    cast = quantize(x, format="e4m3", block=block, rule=rule)
    return values(cast) * descales(cast, fault if block else None)


def _weights(w, fault):
    scales = descales(w, fault)
    if fault == "scales_of_first_expert":
        scales = scales[:1]
    if fault == "scales_of_next_expert":
        scales = np.roll(scales, -1, 0)
    return values(w) * scales


def _by_expert(rows, matrices, ids):
    out = np.zeros((len(rows), matrices.shape[1]), rows.dtype)
    for expert, matrix in enumerate(matrices):
        out[ids == expert] = rows[ids == expert] @ matrix.T
    return out


def _routed(ids, experts, fault):
    """The ids that the matmuls go by, flat."""
    ids, busiest = ids.ravel().copy(), np.bincount(ids[ids >= 0], minlength=1).argmax()
    if fault == "minus_one_is_last_expert":
        ids %= experts
    elif fault == "one_expert_skipped":
        ids[ids == busiest] = -1
    elif fault == "empty_experts_shift_the_rest":
        ids = np.where(ids < 0, -1, np.searchsorted(np.unique(ids[ids >= 0]), ids))
    elif fault == "partial_tile_of_tokens_dropped":
        for expert in range(experts):
            own = np.flatnonzero(ids == expert)
            ids[own[len(own) // 16 * 16 :]] = -1
    return ids


@np.errstate(all="ignore")
def moe(
    x, w1, w2, topk_weights, topk_ids, *, dtype="bf16", rule="amax", cast=True, fault=None, **gating
):
    """`dtype` is that of every intermediate. Without `cast`, only the weights are in FP8."""
    narrow, (tokens, top_k), fault = rounding_to(dtype), topk_ids.shape, fault or ""
    ids, weights = _routed(topk_ids, w1.shape[0], fault), topk_weights.reshape(-1, 1).astype(F32)

    def of(name):
        """The fault, if it is one of this tensor's."""
        return fault.removeprefix(f"{name}_") if fault.startswith(f"{name}_") else None

    x = _as_fp8(x, w1, rule, of("x")) if cast else x.astype(F32)
    gate_up = _by_expert(x.repeat(top_k, 0), _weights(w1, of("w1")), ids)
    if fault in ("weight_early", "weight_in_both_matmuls"):
        gate_up *= weights
    hidden = gated(narrow(gate_up), narrow, fault, **gating)
    hidden = _as_fp8(hidden, w2, rule, of("hidden")) if cast else hidden
    y = _by_expert(hidden, _weights(w2, of("w2")), ids)
    y = narrow(y * {"weight_early": 1, "weight_twice": weights**2}.get(fault, weights))
    total = np.zeros((tokens, y.shape[1]), F32)
    for slot in range(top_k):
        total = narrow(y[slot::top_k] + (0 if fault == "slots_overwrite" else total))
    return total.astype(DTYPES[dtype])


def _problem(rng, seed, entry, longer, scalings=tuple(_BLOCKS)):
    """x is of the seed's family. Gate and up have an rms of 1 to 4, unless it is tiny."""
    experts, top_k = _pick(rng, (4, 2), (4, 1), (8, 2), (6, 3), (3, 2))
    tokens = longer + _pick(rng, 1, 5, 33, 64, int(rng.integers(20, 120)))
    hidden, inner = _pick(rng, 256, 256, 384, 200), _pick(rng, 256, 256, 128, 160)
    x = rounded(_matrix(rng, seed, tokens, hidden), "bf16")
    size = _pick(rng, 1, 2, 4) / max(np.sqrt(np.mean(x**2)), 1e-3)
    weights = []
    for rows, depth, factor in ((2 * inner, hidden, size), (hidden, inner, 1)):
        tiles = 2 ** rng.uniform(-1, 1, (experts, 4, 3)) * 2 ** rng.uniform(-1, 1, (experts, 1, 1))
        w = rng.standard_normal((experts, rows, depth)) + _pick(rng, 0, 0, 0, 0.2)
        w *= tiles.repeat(128, 1).repeat(128, 2)[:, :rows, :depth] * factor / depth**0.5
        weights.append(w.astype(F32))
    block = _BLOCKS[_pick(rng, *scalings)]
    w1, w2 = (quantize(w, format="e4m3", block=block, rule="amax") for w in weights)
    logits = rng.standard_normal((tokens, experts))
    logits[:, rng.integers(experts)] -= _pick(rng, 0, 99)  # an empty expert
    ids = np.argsort(-logits, 1)[:, :top_k].astype(np.int32)
    routing = np.take_along_axis(np.exp(logits) / np.exp(logits).sum(1, keepdims=True), ids, 1)
    if top_k > 1 and rng.random() < 0.5:
        routing /= routing.sum(1, keepdims=True)
    ids[1:][rng.random((tokens - 1, top_k)) < _pick(rng, 0, 0.2)] = -1
    routed = routing.astype(F32), ids
    return Problem((x, w1, w2, *routed), dict(entry.options), (x, *weights, *routed))


@np.errstate(all="ignore")
def _truth(problem):
    x, w1, w2, weights, ids = problem.inputs

    def exact(first, second):
        rows = x.astype(float).repeat(ids.shape[1], 0)
        hidden = gated(_by_expert(rows, first, ids.ravel()), **problem.keywords)
        y = _by_expert(hidden, second, ids.ravel()).reshape(*ids.shape, -1)
        return {"out": np.einsum("tk,tkh->th", weights, y)}

    baseline = {"out": moe(*problem.inputs, **problem.keywords).astype(float)}
    return Truth(
        exact(*problem.unquantized[1:3]), exact(dequantized(w1), dequantized(w2)), baseline
    )


_MOE = Entry("", "moe", moe, problem=_problem, truth=_truth)
_IN_BLOCKS = replace(_MOE, problem=partial(_problem, scalings=("block",)))

ENTRIES = (
    _MOE.sound("bf16_steps"),
    _MOE.sound("float32_pow2", dtype="fp32", rule="pow2"),
    _MOE.sound("weights_only", cast=False),
    _MOE.sound("gpt_oss", GPT_OSS),
    _MOE.faulty("weight_twice", "routing_weight"),
    _MOE.faulty("weight_early", "routing_weight"),
    _MOE.faulty("weight_in_both_matmuls", "routing_weight"),
    _MOE.faulty("gate_and_up_swapped", "gate_order"),
    _MOE.faulty("interleaving_ignored", "gate_order", GPT_OSS),
    _MOE.faulty("clamp_dropped", "clamp", GPT_OSS),
    _IN_BLOCKS.faulty("w1_scales_transposed", "scale_layout"),
    _IN_BLOCKS.faulty("w2_scales_transposed", "scale_layout"),
    _IN_BLOCKS.faulty("w2_scales_one_block_behind", "scale_layout"),
    _IN_BLOCKS.faulty("x_scales_transposed", "scale_layout"),
    _IN_BLOCKS.faulty("hidden_scales_transposed", "scale_layout"),
    _MOE.faulty("w1_scales_of_first_expert", "group_mapping"),
    _MOE.faulty("w2_scales_of_next_expert", "group_mapping"),
    _MOE.faulty("minus_one_is_last_expert", "group_mapping"),
    _MOE.faulty("one_expert_skipped", "group_mapping unwritten"),
    _MOE.faulty("empty_experts_shift_the_rest", "group_mapping"),
    _MOE.faulty("partial_tile_of_tokens_dropped", "tail unwritten"),
    _MOE.faulty("slots_overwrite", "accumulator"),
)
