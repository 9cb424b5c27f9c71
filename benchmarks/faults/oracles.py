"""Results in float64, and low-precision baselines, computed without fp8lab."""

from dataclasses import dataclass

import numpy as np

from .attention import cast_input, packed, sequences, shaped_lse
from .matmul import activate, as_matrix, group_rows
from .numerics import LARGEST, cast_by_amax, rounded
from .quantize import quantize
from .scales import dequantized


@dataclass(frozen=True)
class Truth:
    """Tensors by name. NaN marks rows of padding, which nothing judges."""

    unquantized: dict
    dequantized: dict
    baseline: dict


def _bf16(x):
    return np.where(np.isinf(x), x, rounded(x, "bf16")).astype(np.float64)


def _e4m3(x):
    values, descale = cast_by_amax(x)
    return values.astype(np.float64) * descale


def _attention(x, spans, keywords, wide=np.asarray, narrow=np.asarray):
    """`wide` rounds the scores and the results, and `narrow` P and dS."""
    q, k, v = (x[name] for name in "qkv")
    scale = keywords.get("softmax_scale", q.shape[-1] ** -0.5)
    left, right = (np.inf if side < 0 else side for side in keywords.get("window", (-1, -1)))
    out, dq, dk, dv = (np.zeros(y.shape) for y in (q, q, k, v))
    lse = np.zeros(q.shape[:2])
    for rows, keys in zip(spans["q"], spans["k"], strict=True):
        m, n = len(q[rows]), len(k[keys])
        ahead = np.arange(n) - np.arange(n - m, n)[:, None]
        seen = (ahead >= -left) & (ahead <= (0 if keywords["causal"] else right))
        for h in range(q.shape[1]):
            g = h // (q.shape[1] // k.shape[1])
            s = np.where(seen, wide(q[rows, h] @ k[keys, g].T * scale), -np.inf)
            top = s.max(axis=1, keepdims=True, initial=-1e300)
            p = np.exp(s - top)
            total = p.sum(axis=1, keepdims=True)
            p, lse[rows, h] = p / np.maximum(total, 1), (top + np.log(total))[:, 0]
            p8 = narrow(p)
            out[rows, h] = p8 @ v[keys, g]
            if "dout" in x:
                dp = x["dout"][rows, h] @ v[keys, g].T
                ds = narrow(p * (dp - (p * dp).sum(axis=1, keepdims=True))) * scale
                dq[rows, h] = ds @ k[keys, g]
                dk[keys, g] += ds.T @ q[rows, h]
                dv[keys, g] += p8.T @ x["dout"][rows, h]
    results = {"out": out} | ({"dq": dq, "dk": dk, "dv": dv} if "dout" in x else {})
    return {name: wide(y) for name, y in results.items()} | {"lse": lse}


def _attention_truth(problem, scaling):
    keywords, given = problem.keywords, dict(zip("qkv", problem.inputs, strict=True))
    if "dout" in keywords:
        given["dout"] = keywords["dout"]
    q_spans, k_spans = (sequences(given[n], keywords.get(f"cu_seqlens_{n}")) for n in "qk")
    spans = {"q": q_spans, "k": k_spans, "v": k_spans, "dout": q_spans}
    restored = {}
    for name, x in given.items():
        values, descales = cast_input(x, spans[name], scaling)
        lengths = [span.stop - span.start for span in spans[name]]
        restored[name] = values.astype(np.float64) * descales.repeat(lengths, axis=0)[:, :, None]
    uncast = {name: packed(x).astype(np.float64) for name, x in given.items()}

    def solve(x, *roundings):
        results = _attention(x, spans, keywords, *roundings)
        lse = shaped_lse(results.pop("lse"), given["q"])
        shapes = {name: given["q" if name == "out" else name[1]].shape for name in results}
        return {name: y.reshape(shapes[name]) for name, y in results.items()} | {"lse": lse}

    return Truth(solve(uncast), solve(restored), solve(restored, _bf16, _e4m3))


def _matmul(a, b, bias=0, activation=None, out_format=None, out_scale=1, **groups):
    if groups:
        out = np.full((*a.shape[:-1], b.shape[1]), np.nan)
        for g, rows in enumerate(group_rows(a.shape, **groups)):
            as_matrix(out)[rows] = as_matrix(a)[rows] @ b[g].T
        return out
    out = activate(a @ b.T + bias, activation) * out_scale
    return np.clip(out, -LARGEST[out_format], LARGEST[out_format]) if out_format else out


def _matmul_truth(problem):
    keywords, operands = problem.keywords, [dequantized(x) for x in problem.inputs]
    uncast = [x.astype(np.float64) for x in problem.unquantized]
    baseline = _matmul(*map(_bf16, operands), **keywords)
    baseline = rounded(baseline, keywords.get("out_format", "bf16"))
    outs = _matmul(*uncast, **keywords), _matmul(*operands, **keywords), baseline
    return Truth(*({"out": out} for out in outs))


@np.errstate(all="ignore")
def truth(operation, problem, scaling):
    """`scaling` is that of an attention's own cast of its inputs."""
    if operation == "attention":
        return _attention_truth(problem, scaling)
    if operation != "quantize":
        return _matmul_truth(problem)
    (x,) = problem.inputs
    exact = {"out": x.astype(np.float64)}
    return Truth(exact, exact, {"out": dequantized(quantize(x, **problem.keywords))})
