"""Every use of a private PyTorch API, and every difference between torch 2.11 and 2.16.

A test reaches each one, some only on a GPU.
"""

import contextlib
import functools
import importlib
import json
import os
import platform
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

aten = torch.ops.aten
TRACED_REDUCE_SCATTER = "_c10d_functional::reduce_scatter_tensor"
# Makes the compiler interleave the traced collectives with the adjacent matmuls.
ASYNC_TP_OPTIONS = {"_micro_pipeline_tp": True}
SCALED_MATMUL = "aten::_scaled_mm"

IS_TORCH_2_11 = torch.__version__.startswith("2.11.")
# With `nccl-lazy`, each pair of pipeline ranks has a communicator, so their transfers overlap.
PIPELINE_NCCL_BACKEND = "nccl" if IS_TORCH_2_11 else "nccl-lazy"
# Lets activation offload move the tensors that selective recompute saves.
SELECTIVE_CHECKPOINT_OPTIONS = {} if IS_TORCH_2_11 else {"respect_saved_tensors_hooks": True}
# Elsewhere, TCP stores ignore the TORCH_TCPSTORE_TLS_* environment variables.
SUPPORTS_STORE_TLS = sys.platform == "linux" and not IS_TORCH_2_11
all_gather_single: Any = dist.all_gather_into_tensor if IS_TORCH_2_11 else dist.all_gather_single
reduce_scatter_single: Any = (
    dist.reduce_scatter_tensor if IS_TORCH_2_11 else dist.reduce_scatter_single
)


class PipelineStage(pipelining.PipelineStage):
    """A pipeline stage that connects to its neighbors without a deadlock in torch 2.11."""

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        """Called by torch 2.11 only, whose own version sends to the local rank and crashes Gloo."""
        if self.device.type == "cpu" or self.stage_index >= self.group_size:
            return []
        # NCCL connects at a group's first use, which every rank must reach together.
        sent, received = torch.zeros(2, 1, device=self.device)
        for offset in (1, -1):
            source = (self.group_rank - offset) % self.group_size
            destination = (self.group_rank + offset) % self.group_size
            operations = [
                dist.P2POp(dist.irecv, received, group=self.group, group_peer=source),
                dist.P2POp(dist.isend, sent, group=self.group, group_peer=destination),
            ]
            for work in dist.batch_isend_irecv(operations):
                work.wait()
        return []


def accumulate_gradients_in_fp32(fsdp_module: nn.Module) -> None:
    """Let gathered 16-bit parameters hold fp32 gradients, as FSDP2 does by itself in torch 2.16."""

    def set_gradient_dtype(*_: object) -> None:
        for parameter in fsdp_module.parameters():  # FSDP2 creates them once, at first use
            parameter.grad_dtype = torch.float32
        hook.remove()

    if IS_TORCH_2_11:
        hook = fsdp_module.register_forward_pre_hook(set_gradient_dtype)


def softmax_backward(grad: Tensor, probabilities: Tensor) -> Tensor:
    return aten._softmax_backward_data(grad, probabilities, -1, probabilities.dtype)


@torch.no_grad()
def copy_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each of `sources` to its target. On a GPU, one kernel copies many tensors."""
    torch._foreach_copy_(list(targets), list(sources))


def add_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_add_(list(targets), list(sources))


def scaled_matmul(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, use_fast_accumulation: bool = False
) -> Tensor:
    """Return (a * a_scale) @ (b * b_scale).T in bf16, for FP8 a [M, K] and b [N, K].

    The public `F.scaled_mm` calls another operator, `_scaled_mm_v2`. That has no CPU kernel in
    torch 2.11, and in neither version does asynchronous tensor parallelism fuse it with a
    collective.
    """
    return torch._scaled_mm(
        a, b.T, a_scale, b_scale, out_dtype=torch.bfloat16, use_fast_accum=use_fast_accumulation
    )


def enable_async_tp(group: dist.ProcessGroup) -> None:
    from torch.distributed import _symmetric_memory

    with warnings.catch_warnings(action="ignore"):  # newer releases deprecate this call
        getattr(_symmetric_memory, "enable_symm_mem_for_group", lambda _: None)(group.group_name)


def run_traced_collective(x: Tensor, is_all_gather: bool, size: int, group_name: str) -> Tensor:
    """All-gather or reduce-scatter `x` with the functional collectives that the compiler traces."""
    ops = torch.ops._c10d_functional
    if is_all_gather:
        return ops.wait_tensor(ops.all_gather_into_tensor(x, size, group_name))
    return ops.wait_tensor(ops.reduce_scatter_tensor(x, "sum", size, group_name))


def wrap_as_dtensor(parameter: Any, local: Tensor) -> Any:
    """Wrap `local` like `parameter`, without the move to the mesh's device of the public API."""
    return type(parameter.detach())(local, parameter._spec, requires_grad=False)


def _call_before_reduction(fsdp_module: Any, callback: Callable[[Any, Tensor], None]) -> None:
    """Call `callback(FSDP2's state of a parameter, its unsharded tensor)` for each that trains."""
    if (group := fsdp_module._get_fsdp_state()._fsdp_param_group) is None:
        return
    reduce = group.post_backward

    def post_backward(*args: object) -> None:
        if group.reduce_grads:
            for state in group.fsdp_params:
                unsharded = getattr(state, "_unsharded_param", None)
                if unsharded is not None and unsharded.requires_grad:
                    callback(state, unsharded)
        reduce(*args)

    group.post_backward = post_backward


def register_pre_reduce_hook(fsdp_module: Any, hook: Callable[[Any, str, Tensor], None]) -> None:
    """Call `hook(module, name, gathered parameter)` for trained parameters before reduction."""

    def call_hook(state: Any, unsharded: Tensor) -> None:
        hook(state._module_info.module, state._module_info.param_name, unsharded)

    _call_before_reduction(fsdp_module, call_hook)


def skip_gradient_copies(fsdp_module: Any) -> None:
    """For a mesh of one rank: use each unsharded gradient as the sharded one, with no copy."""

    def move_gradient(state: Any, unsharded: Tensor) -> None:
        sharded = state.sharded_param
        if unsharded.grad is not None and sharded.grad is None:
            sharded.grad = wrap_as_dtensor(sharded, unsharded.grad.to(sharded.dtype))
            unsharded.grad = None

    _call_before_reduction(fsdp_module, move_gradient)


def raise_recompile_limit(count: int) -> None:
    """Allow `count` graphs per function, as each block type and batch size compiles separately."""
    import torch._dynamo as dynamo

    dynamo.config.recompile_limit = max(count, dynamo.config.recompile_limit)


def preload_compiler() -> None:
    """Import and hash what each process would at its first compilation. This starts no thread."""
    for name in (
        "_inductor.compile_fx",
        "_dynamo.backends.debugging",
        "_dynamo.repro.after_dynamo",
    ):
        importlib.import_module(f"torch.{name}")
    importlib.import_module("torch._inductor.codecache").torch_key()


def enable_autograd_cache(tag: str) -> None:
    """Cache graphs with custom autograd functions too. `tag` must cover what their key omits."""
    import torch._functorch.config as config

    config.autograd_cache_allow_custom_autograd_functions = True
    torch.compiler.config.cache_key_tag = tag


def set_elementwise_recompute(is_enabled: bool) -> None:
    """Set whether backward recomputes the norms and gates that feed a matmul, to save memory."""
    import torch._functorch.config as config

    config.ban_recompute_materialized_backward = not is_enabled


def skip_vector_isa_checks() -> None:
    """Skip the compiler's test builds, each of which starts an interpreter and takes seconds.

    From version 12, g++ supports all the x86 instructions that they test.
    """
    import torch._inductor.config as config

    if platform.machine() == "x86_64" and "CXX" not in os.environ and shutil.which("g++"):
        version = subprocess.run(["g++", "-dumpversion"], capture_output=True, text=True).stdout
        if version[:2].isdigit() and int(version[:2]) >= 12:
            config.cpp.vec_isa_ok = True


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output and log-sum-exp for [batch, heads, length, dim]. A GPU uses cuDNN."""
    if not q.is_cuda:
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True)
    return aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True)[:2]


def causal_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    if not q.is_cuda:
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return backward(grad, q, k, v, out, lse[..., 0], 0.0, True)
    seed = q.new_empty((), dtype=torch.int64)  # not read, as there is no dropout
    length = q.shape[2]
    return aten._scaled_dot_product_cudnn_attention_backward(
        grad, q, k, v, out, lse, seed, seed, None, None, None, length, length, 0.0, True
    )


def create_fake_store() -> dist.Store:
    """Return a store for the `fake` backend, whose collectives do nothing, and register it."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()


def create_fake_tensor_mode() -> Any:
    """Return a context manager in which new tensors have shapes but no storage."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


@contextlib.contextmanager
def override_object_serialization(
    pickler: Callable[[Any], Any], unpickler: Callable[[Any], Any]
) -> Iterator[None]:
    """Make torch's object collectives call `pickler(file).dump` and `unpickler(file).load`."""
    c10d: Any = dist.distributed_c10d
    original = c10d._pickler, c10d._unpickler
    c10d._pickler, c10d._unpickler = pickler, unpickler
    try:
        yield
    finally:
        c10d._pickler, c10d._unpickler = original


def get_global_backward_hooks() -> list[dict[int, Any]]:
    """Return the tables of the backward hooks that apply to all modules, by hook id."""
    module = nn.modules.module
    return [module._global_backward_pre_hooks, module._global_backward_hooks]


@contextlib.contextmanager
def wrap_function_backward(wrapper: Callable[[type, Callable[[], Any]], Any]) -> Iterator[None]:
    """Run each `autograd.Function`'s backward as `wrapper(function class, run_backward)`."""
    node_class = torch.autograd.function.BackwardCFunction
    names = ["apply"] if IS_TORCH_2_11 else ["apply", "apply_boxed"]
    methods = {name: getattr(node_class, name) for name in names}

    def call_wrapper(node: Any, method: Callable[..., Any], *args: Any) -> Any:
        return wrapper(node._forward_cls, functools.partial(method, node, *args))

    for name, method in methods.items():
        setattr(node_class, name, functools.partialmethod(call_wrapper, method))
    try:
        yield
    finally:
        for name, method in methods.items():
            setattr(node_class, name, method)


def get_sequence_number(group: dist.ProcessGroup) -> int | None:
    """Return the number of operations issued on `group`, or None if its backend has no count."""
    try:
        return group._get_sequence_number_for_group()  # type: ignore[attr-defined,unused-ignore]
    except RuntimeError:
        return None


def has_pending_communication() -> bool:
    """Return whether a flight recorder has an unfinished collective or transfer.

    Gloo retires a send only when it is waited for, which a pipeline does late, so its sends are
    ignored. In torch 2.11, NCCL never retires the parts of a batch, so its per-group status is used
    instead. In torch 2.16, each backend has its own recorder, and that of "nccl" is named "nccl2".
    """
    c10d: Any = torch._C._distributed_c10d
    entries = json.loads(c10d._dump_fr_trace_json(True, True)).get("entries", [])
    if any(not entry["retired"] and ":send" not in entry["profiling_name"] for entry in entries):
        return True
    if not IS_TORCH_2_11:
        for backend in ("nccl2", "nccl-lazy"):
            entries = json.loads(c10d._dump_fr_trace_json(True, True, backend)).get("entries", [])
            if any(not entry["retired"] for entry in entries):
                return True
    if not hasattr(c10d, "_dump_nccl_trace_json"):
        return False
    statuses = json.loads(c10d._dump_nccl_trace_json(False, False)).get("pg_status") or {}
    return any(
        status["last_enqueued_collective"] != status["last_completed_collective"]
        for status in statuses.values()
    )
