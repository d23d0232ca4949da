# mypy: disallow-untyped-defs=False, disallow-incomplete-defs=False
"""Grouped matmuls of SwiGLU experts in Triton, with the gather and the activation fused in.

Rows are sorted by expert, and `group_ends` [experts] has the index after each expert's last row.
It stays on the device, so no kernel waits for the host. A weight is all experts' matrices, stacked
by rows. Where an input has `source_rows`, row i is read from its row `source_rows[i]`.
No kernel uses atomic additions, so results are deterministic.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr


class TileConfig(NamedTuple):
    rows: int
    columns: int
    depth: int  # along the summed dimension
    warp_count: int
    stage_count: int


# For cards with at least `_LARGE_SHARED_MEMORY_BYTES` of shared memory per block.
LARGE_TILES = {
    "gate_up": TileConfig(128, 128, 64, 8, 4),
    "down_backward": TileConfig(128, 128, 64, 8, 3),
    "matmul": TileConfig(128, 256, 64, 8, 4),
    "weight_gradient": TileConfig(128, 256, 64, 8, 3),
}
# Not tuned: these fit the 99 KiB of shared memory of the smallest bf16 cards.
SMALL_TILES = {
    **dict.fromkeys(LARGE_TILES, TileConfig(128, 128, 64, 8, 3)),
    "gate_up": TileConfig(128, 64, 64, 4, 3),
}
_LARGE_SHARED_MEMORY_BYTES = 220 << 10


def get_tile_config(name: str, device: torch.device) -> TileConfig:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        if getattr(properties, "shared_memory_per_block_optin", 0) >= _LARGE_SHARED_MEMORY_BYTES:
            return LARGE_TILES[name]
    return SMALL_TILES[name]


@triton.jit
def _locate_tile(GROUP_ENDS, EXPERTS: constexpr, N: constexpr, BM: constexpr, BN: constexpr):
    """Return this program's expert, first row, the expert's end row and the column tile index.

    The grid is an upper bound, so the last programs get an empty range of rows.
    """
    column_tiles: constexpr = (N + BN - 1) // BN
    row_tile = tl.program_id(0) // column_tiles
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    ends = tl.load(GROUP_ENDS + experts, mask=experts < EXPERTS, other=0)
    starts = tl.load(GROUP_ENDS + experts - 1, mask=(experts > 0) & (experts < EXPERTS), other=0)
    tile_counts = tl.cdiv(ends - starts, BM)
    local_tile = row_tile - (tl.cumsum(tile_counts, 0) - tile_counts)
    selected = (local_tile >= 0) & (local_tile < tile_counts)
    expert = tl.sum(tl.where(selected, experts, 0))
    first_row = tl.sum(tl.where(selected, starts + local_tile * BM, 0))
    end_row = tl.sum(tl.where(selected, ends, 0))
    return expert.to(tl.int64), first_row, end_row, tl.program_id(0) % column_tiles


@triton.jit
def _get_input_rows(SOURCE_ROWS, rows, end_row):
    """Rows past `end_row` repeat the last one, so that loads need no mask."""
    rows = tl.minimum(rows, end_row - 1)
    if SOURCE_ROWS is not None:
        rows = tl.load(SOURCE_ROWS + rows)
    return rows.to(tl.int64)


@triton.jit
def _get_columns(column_tile, N: constexpr, BN: constexpr):
    """Return the tile's columns, and those wrapped into range for loads with no mask."""
    columns = column_tile * BN + tl.arange(0, BN)
    return columns, tl.max_contiguous(tl.multiple_of(columns % N, 64), 64)


@triton.jit
def _accumulate(
    total, X, W, rows, columns, N: constexpr, K: constexpr, BK: constexpr, TRANSPOSED: constexpr
):
    """total += X[rows] @ W, for one expert's W that is [N, K] if `TRANSPOSED`, else [K, N]."""
    depth = tl.arange(0, BK)
    x = X + rows[:, None] * K + depth[None, :]
    if TRANSPOSED:
        w = W + columns[None, :] * K + depth[:, None]
    else:
        w = W + depth[:, None] * N + columns[None, :]
    for _ in range(K // BK):
        total = tl.dot(tl.load(x), tl.load(w), total)
        x += BK
        w += BK if TRANSPOSED else BK * N
    return total


@triton.jit
def _gate_up_kernel(
    X, SOURCE_ROWS, W_GATE, W_UP, ROUTING_WEIGHTS, GATES, UPS, INNER, GROUP_ENDS,
    EXPERTS: constexpr, N: constexpr, K: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
):  # fmt: skip
    expert, first_row, end_row, column_tile = _locate_tile(GROUP_ENDS, EXPERTS, N, BM, BN)
    if first_row >= end_row:
        return
    rows, depth = first_row + tl.arange(0, BM), tl.arange(0, BK)
    columns, wrapped = _get_columns(column_tile, N, BN)
    x = X + _get_input_rows(SOURCE_ROWS, rows, end_row)[:, None] * K + depth[None, :]
    weight_offsets = wrapped[None, :] * K + depth[:, None]
    w_gate, w_up = W_GATE + expert * (N * K), W_UP + expert * (N * K)
    gates, ups = tl.zeros([BM, BN], tl.float32), tl.zeros([BM, BN], tl.float32)
    for step in range(0, K, BK):
        inputs = tl.load(x + step)
        gates = tl.dot(inputs, tl.load(w_gate + step + weight_offsets), gates)
        ups = tl.dot(inputs, tl.load(w_up + step + weight_offsets), ups)
    routing_weights = tl.load(ROUTING_WEIGHTS + rows, mask=rows < end_row, other=0.0)
    inner = gates * tl.sigmoid(gates) * ups * routing_weights[:, None]
    offsets = rows.to(tl.int64)[:, None] * N + columns[None, :]
    mask = (rows < end_row)[:, None] & (columns < N)[None, :]
    tl.store(GATES + offsets, gates.to(GATES.dtype.element_ty), mask=mask)
    tl.store(UPS + offsets, ups.to(UPS.dtype.element_ty), mask=mask)
    tl.store(INNER + offsets, inner.to(INNER.dtype.element_ty), mask=mask)


@triton.jit
def _down_backward_kernel(
    D_OUT, SOURCE_ROWS, W_DOWN, ROUTING_WEIGHTS, GATES, UPS, D_GATES, D_UPS, D_ROUTING, GROUP_ENDS,
    EXPERTS: constexpr, N: constexpr, K: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
):  # fmt: skip
    expert, first_row, end_row, column_tile = _locate_tile(GROUP_ENDS, EXPERTS, N, BM, BN)
    if first_row >= end_row:
        return
    rows = first_row + tl.arange(0, BM)
    columns, wrapped = _get_columns(column_tile, N, BN)
    input_rows = _get_input_rows(SOURCE_ROWS, rows, end_row)
    d_inner = tl.zeros([BM, BN], tl.float32)
    weight = W_DOWN + expert * (N * K)
    d_inner = _accumulate(d_inner, D_OUT, weight, input_rows, wrapped, N, K, BK, False)
    offsets = rows.to(tl.int64)[:, None] * N + columns[None, :]
    mask = (rows < end_row)[:, None] & (columns < N)[None, :]
    gates = tl.load(GATES + offsets, mask=mask, other=0.0).to(tl.float32)
    ups = tl.load(UPS + offsets, mask=mask, other=0.0).to(tl.float32)
    routing_weights = tl.load(ROUTING_WEIGHTS + rows, mask=rows < end_row, other=0.0)[:, None]
    sigmoid = tl.sigmoid(gates)
    d_ups = d_inner * gates * sigmoid
    d_routing = D_ROUTING + rows * ((N + BN - 1) // BN) + column_tile
    tl.store(d_routing, tl.sum(d_ups * ups, 1), mask=rows < end_row)
    tl.store(D_UPS + offsets, (d_ups * routing_weights).to(D_UPS.dtype.element_ty), mask=mask)
    d_gates = d_inner * ups * routing_weights * sigmoid * (1 + gates * (1 - sigmoid))
    tl.store(D_GATES + offsets, d_gates.to(D_GATES.dtype.element_ty), mask=mask)


@triton.jit
def _matmul_kernel(
    X, W, X_2, W_2, OUT, GROUP_ENDS, TRANSPOSED: constexpr,
    EXPERTS: constexpr, N: constexpr, K: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
):  # fmt: skip
    expert, first_row, end_row, column_tile = _locate_tile(GROUP_ENDS, EXPERTS, N, BM, BN)
    if first_row >= end_row:
        return
    rows = first_row + tl.arange(0, BM)
    columns, wrapped = _get_columns(column_tile, N, BN)
    input_rows, offset = _get_input_rows(None, rows, end_row), expert * (N * K)
    total = tl.zeros([BM, BN], tl.float32)
    total = _accumulate(total, X, W + offset, input_rows, wrapped, N, K, BK, TRANSPOSED)
    if X_2 is not None:
        total = _accumulate(total, X_2, W_2 + offset, input_rows, wrapped, N, K, BK, TRANSPOSED)
    offsets = rows.to(tl.int64)[:, None] * N + columns[None, :]
    mask = (rows < end_row)[:, None] & (columns < N)[None, :]
    tl.store(OUT + offsets, total.to(OUT.dtype.element_ty), mask=mask)


@triton.jit
def _weight_gradient_kernel(
    D_OUT, D_OUT_ROWS, X, X_ROWS, D_W, GROUP_ENDS, ACCUMULATE: constexpr,
    M: constexpr, N: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
):  # fmt: skip
    column_tiles: constexpr = (N + BN - 1) // BN
    expert = tl.program_id(1)
    outputs, wrapped_outputs = _get_columns(tl.program_id(0) // column_tiles, M, BM)
    inputs, wrapped_inputs = _get_columns(tl.program_id(0) % column_tiles, N, BN)
    first_row = tl.load(GROUP_ENDS + expert - 1, mask=expert > 0, other=0)
    end_row = tl.load(GROUP_ENDS + expert)
    total = tl.zeros([BM, BN], tl.float32)
    for start in range(first_row, end_row, BK):
        rows = start + tl.arange(0, BK)
        d_out = D_OUT + _get_input_rows(D_OUT_ROWS, rows, end_row)[:, None] * M
        x = X + _get_input_rows(X_ROWS, rows, end_row)[:, None] * N
        d_out = tl.load(d_out + wrapped_outputs[None, :], mask=(rows < end_row)[:, None], other=0.0)
        total = tl.dot(d_out.T, tl.load(x + wrapped_inputs[None, :]), total)
    d_w = D_W + expert.to(tl.int64) * (M * N) + outputs[:, None] * N + inputs[None, :]
    mask = (outputs < M)[:, None] & (inputs < N)[None, :]
    if ACCUMULATE:
        total += tl.load(d_w, mask=mask)
    tl.store(d_w, total, mask=mask)


def _launch_by_rows(
    kernel, name: str, arguments: list, group_ends: Tensor, output: Tensor, depth: int, *options
) -> None:
    config, expert_count = get_tile_config(name, output.device), len(group_ends)
    row_count, column_count = output.shape
    row_tiles = row_count // config.rows + expert_count
    grid = (row_tiles * triton.cdiv(column_count, config.columns),)
    sizes = expert_count, column_count, depth, config.rows, config.columns, config.depth
    launch_options = {"num_warps": config.warp_count, "num_stages": config.stage_count}
    kernel[grid](*arguments, group_ends, *options, *sizes, **launch_options)


def project_gate_up(
    x: Tensor,
    source_rows: Tensor | None,
    gate_weight: Tensor,
    up_weight: Tensor,
    routing_weights: Tensor,
    group_ends: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return gates, ups and silu(gates) * ups * routing_weights, each [rows, intermediate]."""
    shape = len(routing_weights), len(gate_weight) // len(group_ends)
    gates, ups, inner = (x.new_empty(shape) for _ in range(3))
    arguments = [x, source_rows, gate_weight, up_weight, routing_weights, gates, ups, inner]
    _launch_by_rows(_gate_up_kernel, "gate_up", arguments, group_ends, inner, x.shape[1])
    return gates, ups, inner


def project_down(inner: Tensor, down_weight: Tensor, group_ends: Tensor) -> Tensor:
    output = inner.new_empty(len(inner), len(down_weight) // len(group_ends))
    arguments = [inner, down_weight, None, None, output]
    _launch_by_rows(_matmul_kernel, "matmul", arguments, group_ends, output, inner.shape[1], True)
    return output


def backward_down(
    d_out: Tensor,
    source_rows: Tensor | None,
    down_weight: Tensor,
    routing_weights: Tensor,
    gates: Tensor,
    ups: Tensor,
    group_ends: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `gates`, `ups` and `routing_weights`."""
    d_gates, d_ups = torch.empty_like(gates), torch.empty_like(ups)
    column_tiles = triton.cdiv(
        gates.shape[1], get_tile_config("down_backward", gates.device).columns
    )
    d_routing = gates.new_empty(len(gates), column_tiles, dtype=torch.float32)
    arguments = [d_out, source_rows, down_weight, routing_weights, gates, ups]
    arguments += [d_gates, d_ups, d_routing]
    _launch_by_rows(
        _down_backward_kernel, "down_backward", arguments, group_ends, gates, d_out.shape[1]
    )
    return d_gates, d_ups, d_routing.sum(1, keepdim=True)


def backward_gate_up(
    d_gates: Tensor, d_ups: Tensor, gate_weight: Tensor, up_weight: Tensor, group_ends: Tensor
) -> Tensor:
    """Return the gradient of each input row, [rows, hidden]."""
    d_rows = d_gates.new_empty(len(d_gates), gate_weight.shape[1])
    arguments = [d_gates, gate_weight, d_ups, up_weight, d_rows]
    _launch_by_rows(
        _matmul_kernel, "matmul", arguments, group_ends, d_rows, d_gates.shape[1], False
    )
    return d_rows


def add_weight_gradient(
    d_out: Tensor,
    d_out_rows: Tensor | None,
    x: Tensor,
    x_rows: Tensor | None,
    group_ends: Tensor,
    weight: Tensor,
) -> None:
    """Add each expert's d_out.T @ x to its part of `weight.grad`, in place and in fp32."""
    accumulate = weight.grad is not None
    if not accumulate:
        weight.grad = torch.empty_like(weight, dtype=torch.float32)
    config, sizes = get_tile_config("weight_gradient", x.device), (d_out.shape[1], x.shape[1])
    tile_count = triton.cdiv(sizes[0], config.rows) * triton.cdiv(sizes[1], config.columns)
    _weight_gradient_kernel[tile_count, len(group_ends)](
        *(d_out, d_out_rows, x, x_rows, weight.grad, group_ends, accumulate),
        *(*sizes, config.rows, config.columns, config.depth),
        num_warps=config.warp_count,
        num_stages=config.stage_count,
    )
