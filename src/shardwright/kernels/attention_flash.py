# mypy: disallow-untyped-defs=False, disallow-incomplete-defs=False
"""Flash attention over packed documents, in Triton.

A program computes M tokens of one head, and visits only the tokens in their spans, N at a time. It
masks only the edge blocks. Backward has no atomic additions, so it is deterministic. There are H
query heads, G for each key head. D is their head dimension, and E that of the values.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

_LOG2_E = tl.constexpr(1.4426950408889634)

# (M, N, warps, stages) of each kernel, by head size.
_HOPPER_CONFIGS = {
    64: {"out": (64, 64, 4, 3), "dq": (64, 64, 4, 3), "dkv": (64, 64, 4, 3)},
    128: {"out": (64, 64, 4, 3), "dq": (64, 32, 4, 2), "dkv": (64, 32, 4, 3)},
    256: {"out": (128, 32, 8, 3), "dq": (128, 32, 8, 2), "dkv": (64, 32, 8, 2)},
}
# These are not tuned. They fit in 99 KiB of shared memory, the least of any bf16 GPU.
_DEFAULT_CONFIGS = {
    64: _HOPPER_CONFIGS[64],
    128: dict.fromkeys(("out", "dq", "dkv"), (64, 32, 4, 2)),
}
_FALLBACK_CONFIG = (32, 16, 4, 2)


@triton.jit
def _get_block_pointers(x, start, head, T, H: constexpr, N: constexpr, D: constexpr):
    """Return pointers to N tokens of one head of x [T, H, D], and their bounds mask."""
    rows = tl.arange(0, N)[:, None]
    base = x + (start.to(tl.int64) * H + head) * D
    return base + rows * (H * D) + tl.arange(0, D), start + rows < T


@triton.jit
def _load_block(x, start, head, T, H: constexpr, N: constexpr, D: constexpr):
    pointers, in_bounds = _get_block_pointers(x, start, head, T, H, N, D)
    return tl.load(pointers, mask=in_bounds, other=0.0)


@triton.jit
def _store_block(x, value, start, head, T, H: constexpr, N: constexpr, D: constexpr):
    pointers, in_bounds = _get_block_pointers(x, start, head, T, H, N, D)
    tl.store(pointers, value.to(x.dtype.element_ty), mask=in_bounds)


@triton.jit
def _load_spans(SPANS, start, T, M: constexpr, N: constexpr):
    """Return the span of each of the program's tokens, and four block-aligned bounds.

    The union of the spans lies in [low, high). The range [inner_start, inner_stop) is in every
    span, and needs no mask.
    """
    rows, last = start + tl.arange(0, M), tl.minimum(start + M, T) - 1
    first = tl.load(SPANS + rows, mask=rows < T, other=0)[:, None]
    stop = tl.load(SPANS + T + rows, mask=rows < T, other=0)[:, None]
    low = tl.load(SPANS + start) // N * N
    high = tl.cdiv(tl.load(SPANS + T + last), N) * N
    inner_start = tl.cdiv(tl.load(SPANS + last), N) * N
    inner_stop = tl.maximum(tl.load(SPANS + T + start) // N * N, inner_start)
    return first, stop, low, inner_start, inner_stop, high


@triton.jit
def _count_visited_tokens(low, inner_start, inner_stop, high, EDGES: constexpr):
    return inner_start - low + high - inner_stop if EDGES else inner_stop - inner_start


@triton.jit
def _get_block_start(step, low, inner_start, inner_stop, EDGES: constexpr, N: constexpr):
    """Return the token at offset `step` in the inner range, or in the two concatenated edges."""
    block_start = inner_start + step
    if EDGES:
        block_start = tl.where(
            step < inner_start - low, low + step, inner_stop + step - (inner_start - low)
        )
    return tl.multiple_of(block_start, N)


@triton.jit
def _compute_scores(
    a, b, block_start, first, stop, scale, EDGES: constexpr, CAP: constexpr, N: constexpr
):
    """Return the scores before multiplication by `scale`, and the derivative of the soft cap."""
    s, slope = tl.dot(a, b.T), 1.0
    if CAP > 0:
        tanh = 1 - 2 / (tl.exp(s * (2 * scale / CAP)) + 1)
        s, slope = tanh * (CAP / scale), 1 - tanh * tanh
    if EDGES:
        columns = block_start + tl.arange(0, N)[None, :]
        s = tl.where((columns >= first) & (columns < stop), s, -float("inf"))
    return s, slope


@triton.jit
def _out_kernel(
    Q, K, V, OUT, LSE, SPANS, T, scale,
    CAP: constexpr, H: constexpr, G: constexpr, D: constexpr, E: constexpr,
    M: constexpr, N: constexpr,
):  # fmt: skip
    head = tl.program_id(0) % H
    start = (tl.cdiv(T, M) - 1 - tl.program_id(0) // H) * M  # the longest spans run first
    first, stop, low, inner_start, inner_stop, high = _load_spans(SPANS, start, T, M, N)
    q = _load_block(Q, start, head, T, H, M, D)
    row_max = tl.full([M], -1e30, tl.float32)
    row_sum = tl.zeros([M], tl.float32)
    out = tl.zeros([M, E], tl.float32)
    for edges in tl.static_range(2):
        for step in range(0, _count_visited_tokens(low, inner_start, inner_stop, high, edges), N):
            block_start = _get_block_start(step, low, inner_start, inner_stop, edges, N)
            k = _load_block(K, block_start, head // G, T, H // G, N, D)
            s = _compute_scores(q, k, block_start, first, stop, scale, edges, CAP, N)[0]
            new_max = tl.maximum(row_max, tl.max(s, 1) * (scale * _LOG2_E))
            p = tl.exp2(s * (scale * _LOG2_E) - new_max[:, None])
            rescale = tl.exp2(row_max - new_max)
            row_sum = row_sum * rescale + tl.sum(p, 1)
            v = _load_block(V, block_start, head // G, T, H // G, N, E)
            out = tl.dot(p.to(v.dtype), v, out * rescale[:, None])
            row_max = new_max
    row_sum = tl.maximum(row_sum, 1e-30)  # with a subset of the keys, a query may attend to none
    _store_block(OUT, out / row_sum[:, None], start, head, T, H, M, E)
    rows = start + tl.arange(0, M)
    tl.store(LSE + head * T + rows, (row_max + tl.log2(row_sum)) / _LOG2_E, mask=rows < T)


@triton.jit
def _dq_kernel(
    Q, K, V, DOUT, OUT, LSE, DELTA, DQ, SPANS, T, scale,
    CAP: constexpr, H: constexpr, G: constexpr, D: constexpr, E: constexpr,
    M: constexpr, N: constexpr,
):  # fmt: skip
    head = tl.program_id(0) % H
    start = (tl.cdiv(T, M) - 1 - tl.program_id(0) // H) * M
    first, stop, low, inner_start, inner_stop, high = _load_spans(SPANS, start, T, M, N)
    q, d_out = _load_block(Q, start, head, T, H, M, D), _load_block(DOUT, start, head, T, H, M, E)
    rows = start + tl.arange(0, M)
    lse = tl.load(LSE + head * T + rows, mask=rows < T, other=0.0)
    delta = tl.sum(
        d_out.to(tl.float32) * _load_block(OUT, start, head, T, H, M, E).to(tl.float32), 1
    )
    tl.store(DELTA + head * T + rows, delta, mask=rows < T)
    dq = tl.zeros([M, D], tl.float32)
    for edges in tl.static_range(2):
        for step in range(0, _count_visited_tokens(low, inner_start, inner_stop, high, edges), N):
            block_start = _get_block_start(step, low, inner_start, inner_stop, edges, N)
            k = _load_block(K, block_start, head // G, T, H // G, N, D)
            v = _load_block(V, block_start, head // G, T, H // G, N, E)
            dp = tl.dot(d_out, v.T)
            s, slope = _compute_scores(q, k, block_start, first, stop, scale, edges, CAP, N)
            p = tl.exp2(s * (scale * _LOG2_E) - lse[:, None])
            dq = tl.dot((p * (dp - delta[:, None]) * slope).to(k.dtype), k, dq)
    _store_block(DQ, dq * scale, start, head, T, H, M, D)


@triton.jit
def _dkv_kernel(
    Q, K, V, DOUT, LSE, DELTA, DK, DV, SPANS, T, scale,
    CAP: constexpr, H: constexpr, G: constexpr, D: constexpr, E: constexpr,
    M: constexpr, N: constexpr,
):  # fmt: skip
    group = tl.program_id(0) % (H // G)
    start = tl.program_id(0) // (H // G) * M
    first, stop, low, inner_start, inner_stop, high = _load_spans(SPANS + 2 * T, start, T, M, N)
    k = _load_block(K, start, group, T, H // G, M, D)
    v = _load_block(V, start, group, T, H // G, M, E)
    dk, dv = tl.zeros([M, D], tl.float32), tl.zeros([M, E], tl.float32)
    for edges in tl.static_range(2):
        for visit in range(
            G * (_count_visited_tokens(low, inner_start, inner_stop, high, edges) // N)
        ):
            head = group * G + visit % G
            block_start = _get_block_start(visit // G * N, low, inner_start, inner_stop, edges, N)
            q, d_out = (
                _load_block(Q, block_start, head, T, H, N, D),
                _load_block(DOUT, block_start, head, T, H, N, E),
            )
            rows = block_start + tl.arange(0, N)
            lse = tl.load(LSE + head * T + rows, mask=rows < T, other=0.0)
            delta = tl.load(DELTA + head * T + rows, mask=rows < T, other=0.0)
            dp = tl.dot(v, d_out.T)
            s, slope = _compute_scores(k, q, block_start, first, stop, scale, edges, CAP, N)
            p = tl.exp2(s * (scale * _LOG2_E) - lse[None, :])
            dv = tl.dot(p.to(q.dtype), d_out, dv)
            dk = tl.dot((p * (dp - delta[None, :]) * slope).to(q.dtype), q, dk)
    _store_block(DK, dk * scale, start, group, T, H // G, M, D)
    _store_block(DV, dv, start, group, T, H // G, M, E)


def _pad_head_dim(x: Tensor) -> Tensor:
    """Zero-pad the head dimension to a power of two, which Triton's blocks require."""
    padding = max(triton.next_power_of_2(x.shape[2]), 16) - x.shape[2]
    return F.pad(x, (0, padding)) if padding else x


def _trim_head_dim(x: Tensor, original: Tensor) -> Tensor:
    return x[..., : original.shape[2]].contiguous()


def _launch_kernel(kernel, name: str, tensors: list[Tensor], scale: float, soft_cap: float) -> None:
    q, k, v = tensors[:3]
    token_count, head_count, head_dim = q.shape
    is_hopper = q.is_cuda and torch.cuda.get_device_capability(q.device)[0] == 9
    configs = (_HOPPER_CONFIGS if is_hopper else _DEFAULT_CONFIGS).get(
        max(head_dim, v.shape[2]), {}
    )
    block_m, block_n, warp_count, stage_count = configs.get(name, _FALLBACK_CONFIG)
    program_count = triton.cdiv(token_count, block_m) * (
        k.shape[1] if name == "dkv" else head_count
    )
    constants = (
        soft_cap,
        head_count,
        head_count // k.shape[1],
        head_dim,
        v.shape[2],
        block_m,
        block_n,
    )
    kernel[(program_count,)](
        *tensors, token_count, scale, *constants, num_warps=warp_count, num_stages=stage_count
    )


def forward(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float, soft_cap: float
) -> tuple[Tensor, Tensor]:
    padded = [_pad_head_dim(x) for x in (q, k, v)]
    out = q.new_empty(*q.shape[:2], padded[2].shape[2])
    lse = q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)
    _launch_kernel(_out_kernel, "out", [*padded, out, lse, spans], scale, soft_cap)
    return _trim_head_dim(out, v), lse


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    spans: Tensor,
    scale: float,
    soft_cap: float,
) -> tuple[Tensor, Tensor, Tensor]:
    padded = [_pad_head_dim(x) for x in (q, k, v, grad)]
    lse = lse * _LOG2_E.value
    dq, dk, dv, delta = map(torch.empty_like, (*padded[:3], lse))
    _launch_kernel(
        _dq_kernel, "dq", [*padded, _pad_head_dim(out), lse, delta, dq, spans], scale, soft_cap
    )
    _launch_kernel(_dkv_kernel, "dkv", [*padded, lse, delta, dk, dv, spans], scale, soft_cap)
    return _trim_head_dim(dq, q), _trim_head_dim(dk, k), _trim_head_dim(dv, v)
