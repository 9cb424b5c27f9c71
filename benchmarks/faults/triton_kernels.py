"""Two plain, sound Triton kernels. `edits` makes the faulty ones from this file's text."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["heads", "kv_heads", "dim", "v_dim", "left", "right"])
def attention_forward(
    Q, K, V, QDescale, KDescale, VDescale, Out, Lse, QOffsets, KOffsets,
    softmax_scale, heads, kv_heads, dim, v_dim, left, right,
    TILE: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Packed (token, head, dim) tensors, and descales for each (sequence, head)."""
    head, sequence = tl.program_id(1), tl.program_id(2)
    kv_head = head // (heads // kv_heads)
    q_start, k_start = tl.load(QOffsets + sequence), tl.load(KOffsets + sequence)
    queries = tl.load(QOffsets + sequence + 1) - q_start
    keys = tl.load(KOffsets + sequence + 1) - k_start
    rows, channels = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, DIM)
    q_rows, live = (q_start + rows) * heads + head, rows < queries
    q_mask = live[:, None] & (channels < dim)[None, :]
    q = tl.load(Q + q_rows[:, None] * dim + channels[None, :], mask=q_mask, other=0.0)
    q_descale = tl.load(QDescale + sequence * heads + head)
    k_descale = tl.load(KDescale + sequence * kv_heads + kv_head)
    v_descale = tl.load(VDescale + sequence * kv_heads + kv_head)
    to_log2 = q_descale * k_descale * softmax_scale * 1.4426950408889634
    own = rows + keys - queries
    p_scale = 256.0

    top = tl.full([TILE], float("-inf"), tl.float32)
    total = tl.zeros([TILE], tl.float32)
    acc = tl.zeros([TILE, DIM], tl.float32)
    for tile in range(tl.cdiv(keys, TILE)):
        columns = tile * TILE + tl.arange(0, TILE)
        k_rows, inside = (k_start + columns) * kv_heads + kv_head, columns < keys
        k_mask = inside[None, :] & (channels < dim)[:, None]
        k = tl.load(K + k_rows[None, :] * dim + channels[:, None], mask=k_mask, other=0.0)
        v_mask = inside[:, None] & (channels < v_dim)[None, :]
        v = tl.load(V + k_rows[:, None] * v_dim + channels[None, :], mask=v_mask, other=0.0)
        ahead = columns[None, :] - own[:, None]
        seen = (ahead >= -left) & (ahead <= right)
        seen = seen & inside[None, :]
        s = tl.where(seen, tl.dot(q, k) * to_log2, float("-inf"))
        new_top = tl.maximum(top, tl.max(s, 1))
        origin = tl.where(new_top == float("-inf"), 0.0, new_top)
        p, rescale = tl.exp2(s - origin[:, None]), tl.exp2(top - origin)
        total = total * rescale + tl.sum(p, 1)
        acc = acc * rescale[:, None]
        acc += tl.dot((p * p_scale).to(tl.float8e4nv), v) * (v_descale / p_scale)
        top = new_top

    total = tl.where(total == 0, 1.0, total)
    out_mask = live[:, None] & (channels < v_dim)[None, :]
    tl.store(Out + q_rows[:, None] * v_dim + channels[None, :], acc / total[:, None], mask=out_mask)
    lse = (top + tl.log2(total)) * 0.6931471805599453
    tl.store(Lse + q_rows, lse, mask=live)


@triton.jit(do_not_specialize=["M", "N", "K"])
def grouped_matmul(
    A, B, ADescale, BDescale, Out, Starts, Counts, M, N, K,
    TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A is (M, K) and B (group, N, K), with a descale for every `DEPTH` values of each row."""
    group = tl.program_id(2)
    offsets = tl.program_id(0) * TILE + tl.arange(0, TILE)
    rows, live = tl.load(Starts + group) + offsets, offsets < tl.load(Counts + group)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < N
    b_rows = group * N + columns
    blocks = tl.cdiv(K, DEPTH)

    acc = tl.zeros([TILE, TILE], tl.float32)
    for block in range(blocks):
        depths = block * DEPTH + tl.arange(0, DEPTH)
        a_mask = live[:, None] & (depths < K)[None, :]
        a = tl.load(A + rows[:, None] * K + depths[None, :], mask=a_mask, other=0.0)
        b_mask = inside[None, :] & (depths < K)[:, None]
        b = tl.load(B + b_rows[None, :] * K + depths[:, None], mask=b_mask, other=0.0)
        a_descale = tl.load(ADescale + rows * blocks + block, mask=live, other=0.0)
        b_descale = tl.load(BDescale + b_rows * blocks + block, mask=inside, other=0.0)
        acc += tl.dot(a, b) * (a_descale[:, None] * b_descale[None, :])

    mask = live[:, None] & inside[None, :]
    tl.store(Out + rows[:, None] * N + columns[None, :], acc, mask=mask)
