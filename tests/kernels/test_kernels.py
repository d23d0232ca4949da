"""Each kernel against its reference formula, on the CPU and on a GPU if there is one."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from shardwright.architectures.config_reader import parse_model_config
from shardwright.architectures.model_config import RopeConfig
from shardwright.kernels import attention, grouped_matmul, output_head
from shardwright.kernels.embedding import EmbeddingFunction
from shardwright.kernels.gradient_norm import compute_squared_norm
from shardwright.layout import flops
from shardwright.model.layers import Linear
from shardwright.model.native import rotary
from shardwright.model.native.experts import RoutedExperts
from shardwright.model.parallel_hooks import ParallelHooks
from shardwright.runtime.torch_compat import scaled_matmul, softmax_backward
from tests.support import harness, model_configs

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1.5e-2}


def compute_relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def create_weight(*shape, device, dtype):
    parameter = torch.nn.Parameter(torch.randn(*shape, device=device).to(dtype))
    parameter.grad_dtype = torch.float32
    return parameter


def create_mask(positions, window, device):
    return attention.create_mask(attention.compute_spans(positions, window), torch.device(device))


def check_attention(
    device, dtype, lengths, window, head_count, kv_head_count, dim, soft_cap=0.0, v_dim=None
):
    torch.manual_seed(0)
    positions = torch.cat([torch.arange(length) for length in lengths])
    q, k, v, grad = (
        torch.randn(len(positions), count, size, device=device).to(dtype).requires_grad_()
        for count, size in (
            (head_count, dim),
            (kv_head_count, dim),
            (kv_head_count, v_dim or dim),
            (head_count, v_dim or dim),
        )
    )
    out = attention.compute_attention(
        q, k, v, create_mask(positions, window, device), dim**-0.5, soft_cap
    )

    distances = torch.arange(len(positions))[:, None] - torch.arange(len(positions))
    is_visible = (
        (distances >= 0)
        & (distances <= positions[:, None])
        & (distances < (window or len(positions)))
    )
    keys, values = (x.double().repeat_interleave(head_count // kv_head_count, 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), keys) / dim**0.5
    scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
    reference = torch.einsum(
        "hqk,khd->qhd", scores.where(is_visible.to(device), -torch.inf).softmax(-1), values
    )
    actual = out, *torch.autograd.grad(out, (q, k, v), grad)
    expected = reference, *torch.autograd.grad(reference, (q, k, v), grad.double())
    assert (
        max(
            compute_relative_error(a.detach(), b.detach())
            for a, b in zip(actual, expected, strict=True)
        )
        < TOLERANCES[dtype]
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("lengths", "window"),
    [
        ([5, 7, 4], 0),
        ([300], 0),
        ([1, 130, 64, 1, 1, 203], 0),
        ([200, 137], 70),
        ([90, 10], 2),
        ([70] * 3, 0),
        ([70] * 3, 9),
        ([6, 3, 3], 3),
        ([4, 4, 4], 2),
    ],
)
def test_attention(device, dtype, lengths, window):
    check_attention(device, dtype, lengths, window, head_count=6, kv_head_count=2, dim=16)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_attention_with_capped_scores_and_narrower_values(device, dtype):
    check_attention(
        device,
        dtype,
        [150, 3, 47],
        0,
        head_count=2,
        kv_head_count=2,
        dim=192,
        soft_cap=2.0,
        v_dim=128,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 80, 128, 256])
@pytest.mark.parametrize(
    ("lengths", "window"), [([1024, 1024], 0), ([2048], 1024), ([700, 3, 321, 1024], 0)]
)
def test_flash_attention_at_real_sizes(dim, lengths, window):
    check_attention("cuda", torch.bfloat16, lengths, window, head_count=6, kv_head_count=2, dim=dim)


@pytest.mark.parametrize(
    ("lengths", "window", "expected_length"),
    [([2048] * 2, 0, 2048), ([1024] * 2, 4096, 1024), ([4096], 2048, 0), ([24, 1000, 1024], 0, 0)],
)
def test_cudnn_gets_only_plain_causal_batches(monkeypatch, lengths, window, expected_length):
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    monkeypatch.setattr(attention, "_can_use_flash", lambda q: True)
    spans = attention.compute_spans(torch.cat([*map(torch.arange, lengths)]), window)
    q = SimpleNamespace(is_cuda=True, shape=(1, 1, 128), device=torch.device("cuda"))
    assert attention._get_library_length(q, q, spans, 128**-0.5, 0.0) == expected_length


@pytest.mark.parametrize("device", DEVICES)
def test_one_document_does_not_affect_another(device):
    mask = create_mask(torch.cat([torch.arange(n) for n in (5, 7, 4)]), 0, device)
    x = torch.randn(16, 2, 16, device=device).bfloat16()
    changed = torch.cat([x[:5] * 30, x[5:]])
    before, after = (attention.compute_attention(y, y, y, mask, 0.25, 0.0) for y in (x, changed))
    assert torch.equal(before[5:], after[5:])
    assert not torch.equal(before[:5], after[:5])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_fused_loss_in_several_chunks(device, dtype, monkeypatch):
    monkeypatch.setitem(flops.MAX_LOGITS_PER_CHUNK, device, 1)
    torch.manual_seed(0)
    hidden = (torch.randn(700, 16, device=device) / 4).to(dtype).requires_grad_()
    table = create_weight(101, 16, device=device, dtype=dtype)
    targets = torch.randint(101, (700,), device=device).where(hidden[:, 0] > 0, -100)
    chunk_sizes = []

    def record_log_sums(logits, soft_cap):
        chunk_sizes.append(len(logits))
        return output_head.compute_log_sums(logits, soft_cap)

    actual = output_head.OutputHead(compute_log_sums=record_log_sums)(
        hidden, table, targets, torch.tensor(0.25, device=device)
    )
    actual.backward()
    reference_input, reference_weight = (
        hidden.detach().double().requires_grad_(),
        table.detach().double().requires_grad_(),
    )
    expected = F.cross_entropy(reference_input @ reference_weight.T, targets, reduction="sum") / 4
    expected.backward()
    assert chunk_sizes == [256, 256, 188]
    assert compute_relative_error(actual.detach(), expected.detach()) < TOLERANCES[dtype]
    assert (
        max(
            compute_relative_error(hidden.grad, reference_input.grad),
            compute_relative_error(table.grad, reference_weight.grad),
        )
        < TOLERANCES[dtype]
    )


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_gradients_are_summed_in_fp32(device):
    table = create_weight(3, 8, device=device, dtype=torch.bfloat16)
    EmbeddingFunction.apply(
        torch.ones(2000, dtype=torch.long, device=device), table, None
    ).sum().backward()
    assert table.grad[:, 0].tolist() == [0, 2000, 0]

    linear = Linear(8, 8, bias=False)
    linear.weight = create_weight(8, 8, device=device, dtype=torch.bfloat16)
    for term in [1.0] + [2**-9] * 256:
        x = torch.full((1, 8), term, dtype=torch.bfloat16, device=device, requires_grad=True)
        linear(x).sum().backward()
    assert linear.weight.grad.unique().tolist() == [1.5]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("used_experts", [[0], [5, 2, 3]])
def test_experts_when_most_are_unused(device, dtype, used_experts):
    torch.manual_seed(0)
    config = parse_model_config(
        {**harness.BASE_CONFIG, **model_configs.ARCHITECTURES["mixtral"], "num_local_experts": 8},
        "",
    )
    experts = RoutedExperts(config, config.experts, False, ParallelHooks())
    layers = experts.gate_proj, experts.up_proj, experts.down_proj
    for layer in layers:
        layer.weight = create_weight(*layer.weight.shape, device=device, dtype=dtype)
    x = (torch.randn(37, 32, device=device) / 6).to(dtype).requires_grad_()
    expert_indices = torch.tensor(used_experts, device=device)[
        torch.randint(len(used_experts), (37, 2))
    ]
    routing_weights = torch.rand(37, 2, device=device)
    out = experts(x, expert_indices, routing_weights)
    out.float().square().sum().backward()

    reference_input, *reference = (
        tensor.detach().double().requires_grad_()
        for tensor in (x, *(layer.weight for layer in layers))
    )
    gate, up, down = (w.unflatten(0, (8, -1))[expert_indices] for w in reference)
    intermediate = F.silu(gate @ reference_input[:, None, :, None]) * (
        up @ reference_input[:, None, :, None]
    )
    expected = ((down @ intermediate)[..., 0] * routing_weights[..., None]).sum(1)
    expected.square().sum().backward()
    pairs = [(out.detach(), expected.detach()), (x.grad, reference_input.grad)]
    pairs += [(layer.weight.grad, w.grad) for layer, w in zip(layers, reference, strict=True)]
    assert max(compute_relative_error(a, b) for a, b in pairs) < TOLERANCES[dtype]
    assert not layers[0].weight.grad[-48:].any()


def test_experts_on_a_cpu_use_few_matmul_shapes_in_bf16():
    layer = Linear(8, 16)
    layer.weight = create_weight(16, 8, device="cpu", dtype=torch.bfloat16)
    x = torch.randn(1000, 8).bfloat16().requires_grad_()
    with torch.profiler.profile(record_shapes=True) as profile:
        for boundary in range(100, 200):
            group_ends = [boundary, len(x)]
            grouped_matmul.GroupedLinearFunction.apply(
                x, layer.weight, group_ends, layer.handle
            ).sum().backward()
    shapes = {str(event.input_shapes[:2]) for event in profile.events() if event.name == "aten::mm"}
    assert 0 < len(shapes) < 20  # of 400 without padding


def test_rotary_tables_stay_exact_at_long_range():
    cos, sin = rotary.RotaryEmbedding(RopeConfig(10000.0), 64)(torch.arange(8192))
    angles = torch.arange(8192.0).double()[:, None] / 10000 ** (torch.arange(32.0).double() / 32)
    assert (cos[:, 0, 0] - angles.cos()).abs().max() < 1e-3
    assert (sin[:, 0, 1] - angles.sin()).abs().max() < 1e-3


def test_norm_of_a_large_gradient():
    gradient = torch.rand(4096, 4096)
    assert (
        compute_relative_error(compute_squared_norm([gradient]), gradient.double().square().sum())
        < 1e-6
    )


def test_private_softmax_backward():
    x, grad = torch.randn(3, 5, requires_grad=True), torch.randn(3, 5)
    x.softmax(-1).backward(grad)
    torch.testing.assert_close(softmax_backward(grad, x.detach().softmax(-1)), x.grad)


@pytest.mark.parametrize("device", DEVICES)
def test_private_scaled_matmul(device):
    a, b = (torch.randn(n, 32, device=device).to(torch.float8_e4m3fn) for n in (16, 48))
    scale = torch.tensor(0.5, device=device)
    assert (
        compute_relative_error(scaled_matmul(a, b, scale, scale), a.float() @ b.float().T / 4)
        < 1e-2
    )


def test_long_documents_on_a_cpu_use_the_library_kernel_with_the_same_result(monkeypatch):
    inputs = [torch.randn(256, head_count, 8, requires_grad=True) for head_count in (4, 2, 2)]
    mask = attention.create_mask(
        attention.compute_spans(torch.arange(128).repeat(2), 0), torch.device("cpu")
    )

    def compute_results():
        out = attention.compute_attention(*inputs, mask, 8**-0.5, 0.0)
        return out, *torch.autograd.grad(out.square().sum(), inputs)

    tiled = compute_results()
    monkeypatch.setitem(attention._MIN_LIBRARY_TOKENS, "cpu", 128)
    monkeypatch.setattr(attention, "attention_tiles", None)
    torch.testing.assert_close(compute_results(), tiled, rtol=0, atol=2e-5)
