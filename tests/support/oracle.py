"""The reference implementation: `transformers` in one process, on each document separately."""

import fnmatch
import functools
import itertools
import math
import tempfile
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from shardwright.architectures import weight_names
from shardwright.model.initialization import initialize_slice
from shardwright.model.native.decoder import build_unsharded_decoder
from tests.support import harness


class ReferenceResult(NamedTuple):
    losses: list
    grad_norms: list
    gradients: dict  # of the first step
    weights: dict  # after the last step
    routing: list  # in each step, the balance loss and each layer's load


def load_model(directory):
    return AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def split_documents(rows):
    """Yield, for each packed row, a list of its documents' `(tokens, targets)`."""
    for tokens, targets, positions, length in zip(*map(torch.from_numpy, rows), strict=True):
        starts = [*(positions[:length] == 0).nonzero().flatten().tolist(), int(length)]
        yield [
            (tokens[start:stop], targets[start:stop]) for start, stop in itertools.pairwise(starts)
        ]


def compute_mean_loss(model, rows, finish_row=lambda: None):
    """Return the mean loss over packed `rows`, and the number of targets."""
    loss_sum = 0
    target_count = int((rows.targets >= 0).sum())
    for documents in split_documents(rows):
        for tokens, targets in documents:
            logits = model(tokens[None]).logits[0]
            loss_sum = loss_sum + F.cross_entropy(logits, targets, reduction="sum")
        finish_row()
    return loss_sum / target_count, target_count


class ReferenceRouters:
    """Expert load balancing as the manual defines it, using hooks on the `transformers` routers."""

    def __init__(self, model, moe, updates_bias):
        self.moe = moe
        self.updates_bias = updates_bias
        self.routers = [
            module for name, module in model.named_modules() if name.endswith("mlp.gate")
        ]
        self.row_lengths = []  # set before each step
        self.row_losses = []
        self.decisions = {router: [] for router in self.routers}  # of the current row
        self.loads = dict.fromkeys(self.routers, 0)
        for router in self.routers:
            router.register_forward_hook(self.record_routing)

    def record_routing(self, router, _inputs, output):
        logits, weights, expert_indices = output
        expert_count, top_k = logits.shape[1], expert_indices.shape[1]
        uses_sigmoid = hasattr(router, "e_score_correction_bias")
        scores = logits.sigmoid() if uses_sigmoid else logits.softmax(1)
        previous_load = sum(choices.sum(0) for _, choices in self.decisions[router])
        choices = F.one_hot(expert_indices, expert_count).sum(1)
        self.decisions[router].append((scores / scores.sum(1, keepdim=True), choices))
        if self.moe.capacity_factor:
            mean_load = self.row_lengths[len(self.row_losses)] * top_k / expert_count
            capacity = math.ceil(mean_load * self.moe.capacity_factor)
            is_within_capacity = previous_load + choices.cumsum(0) <= capacity
            weights = weights * is_within_capacity.gather(1, expert_indices)
        return logits, weights, expert_indices

    def finish_row(self):
        layer_losses = []
        for router, decisions in self.decisions.items():
            scores, choices = map(torch.cat, zip(*decisions, strict=True))
            load_fractions = choices.sum(0) / choices.sum()
            layer_losses.append(scores.shape[1] * load_fractions @ scores.mean(0))
            self.loads[router] = self.loads[router] + choices.sum(0)
            decisions.clear()
        self.row_losses.append(sum(layer_losses) / max(len(layer_losses), 1))

    def finish_step(self):
        """Return the balance loss and each layer's expert loads."""
        loss = sum(self.row_losses) / len(self.row_losses)
        loads = [load.float() for load in self.loads.values()]
        if self.moe.balance == "bias" and self.updates_bias:
            for router, load in zip(self.routers, loads, strict=True):
                router.e_score_correction_bias += self.moe.bias_rate * (load.mean() - load).sign()
        self.row_losses = []
        self.loads = dict.fromkeys(self.routers, 0)
        return loss, loads


def convert_to_stored_format(model, tensors):
    """Convert a tensor for each parameter to the names and shapes of `model`'s weight files."""
    with tempfile.TemporaryDirectory() as directory:
        state = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        model.save_pretrained(directory, state_dict=state)
        stored = load_file(f"{directory}/model.safetensors")
        return {name: tensor.clone() for name, tensor in stored.items()}


def assemble_in_stored_format(settings, slices_by_rank):
    """Assemble the native decoder's slices under the names and shapes of the weight files."""
    config = harness.prepare_job({**settings, "run.dir": "/nonexistent"}).model.config
    tensors = harness.assemble_tensors(slices_by_rank)
    adapters = {name: tensors.pop(name) for name in list(tensors) if ".lora_" in name}
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    blocks_by_name = {}
    for mapping in weight_names.map_parameters(config, shapes):
        block = tensors[mapping.parameter_name][mapping.start_row :][: mapping.row_count]
        blocks_by_name.setdefault(mapping.stored_name, []).append(
            (mapping.stored_start_row, block.T if mapping.is_transposed else block)
        )
    return adapters | {
        name: torch.cat([block for _, block in sorted(blocks)], -1)
        for name, blocks in blocks_by_name.items()
    }


def orthogonalize_matrix(matrix):
    """Apply Muon's Newton-Schulz iteration, computed on the singular values."""
    u, values, v = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm().clamp(min=1e-20)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (u * values @ v * 0.2 * max(matrix.shape) ** 0.5).float()


class ReferenceMuon:
    def __init__(self, parameters, optim):
        self.parameters = parameters
        self.optim = optim
        self.momenta = dict.fromkeys(parameters, 0)

    @torch.no_grad()
    def step(self):
        lr, beta = self.optim.lr, self.optim.beta1
        for name, weight in self.parameters.items():
            self.momenta[name] = beta * self.momenta[name] + weight.grad
            direction = weight.grad + beta * self.momenta[name]
            weight *= 1 - lr * self.optim.weight_decay
            matrices, updates = _split_matrices(name, weight), _split_matrices(name, direction)
            for matrix, update in zip(matrices, updates, strict=True):
                matrix -= lr * orthogonalize_matrix(update)


def _split_matrices(name, tensor):
    """Return views of the matrices that `transformers` stacks or fuses in the parameter `name`."""
    matrices = tensor.view(-1, *tensor.shape[-2:])
    if "c_attn" in name:
        return [part for matrix in matrices for part in matrix.chunk(3, 1)]
    part_count = 2 if "gate_up" in name else 1
    return [part for matrix in matrices for part in matrix.chunk(part_count, 0)]


def add_adapters(model, job):
    """Add LoRA to `model` with forward hooks. Returns A and B under the native decoder's names."""
    settings, config = job.settings, job.model.config
    decoder = build_unsharded_decoder(config, settings)
    shapes = {name: tuple(parameter.shape) for name, parameter in decoder.named_parameters()}

    def add_lora_output(lora_a, lora_b, start_column, _module, inputs, output):
        update = inputs[0] @ lora_a.T @ lora_b.T * settings.lora.alpha / settings.lora.rank
        return output + F.pad(update, (start_column, output.shape[-1] - start_column - len(lora_b)))

    adapters = {}
    for a_name in (name for name in shapes if ".lora_A." in name):
        b_name = a_name.replace("lora_A", "lora_B")
        base_name = a_name.replace(".lora_A", "")
        lora_a = torch.empty(shapes[a_name])
        lora_b = torch.zeros(shapes[b_name], requires_grad=True)
        initialize_slice(lora_a, a_name, shapes[a_name], (0, 0), settings.run.seed, config)
        adapters |= {a_name: lora_a.requires_grad_(), b_name: lora_b}
        (mapping,) = weight_names.map_parameters(config, {base_name: shapes[base_name]})
        module = model.get_submodule(mapping.stored_name.removesuffix(".weight"))
        module.register_forward_hook(
            functools.partial(add_lora_output, lora_a, lora_b, mapping.stored_start_row)
        )
    return adapters


def train_reference(settings, compute_loss=compute_mean_loss):
    """Return the expected result of `settings`. Only the sample order comes from Shardwright."""
    ignored_prefixes = (
        "run.dir",
        "parallel.",
        "train.micro_batch",
        "train.recompute",
        "train.compile",
        "train.precision",
        "train.offload",
    )
    items = tuple(item for item in settings.items() if not item[0].startswith(ignored_prefixes))
    return _train_cached(items, compute_loss)


def _select_trained_parameters(model, settings):
    if settings.lora.rank:
        return {}
    frozen_patterns = [f"*.{pattern}.*" for pattern in settings.model.freeze]
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if not any(fnmatch.fnmatch(f".{name}", pattern) for pattern in frozen_patterns)
    }


def _is_muon_parameter(name, parameter):
    is_in_block = ".layers." in name or ".h." in name
    return is_in_block and parameter.ndim > 1 and "gate.weight" not in name


def _create_optimizer(model, parameters, optim):
    embeddings = {model.get_input_embeddings().weight, model.lm_head.weight} & set(parameters)
    matrices = [weight for weight in parameters if weight.ndim > 1 and weight not in embeddings]
    vectors = [weight for weight in parameters if weight.ndim == 1]
    groups = [
        {
            "params": list(embeddings),
            "weight_decay": optim.weight_decay,
            "lr": optim.lr * optim.table_gain,
        },
        {"params": matrices, "weight_decay": optim.weight_decay},
        {"params": vectors, "weight_decay": 0},
    ]
    if optim.name == "sgd":
        return torch.optim.SGD(groups, optim.lr, optim.momentum)
    return torch.optim.AdamW(groups, optim.lr, (optim.beta1, optim.beta2), optim.eps)


def _get_batch_size(settings, consumed_samples):
    for entry in settings.train.batch_warmup:
        batch_size, token_limit = map(int, entry.split(":"))
        if consumed_samples * settings.data.seq_len < token_limit:
            return batch_size
    return settings.train.global_batch


@functools.cache
def _train_cached(settings_items, compute_loss):
    job = harness.prepare_job({**dict(settings_items), "run.dir": "/nonexistent"})
    settings = job.settings
    model = load_model(settings.model.source)
    model_parameters = _select_trained_parameters(model, settings)
    adapters = add_adapters(model, job)
    trained = model_parameters | adapters
    muon_parameters = {
        name: parameter
        for name, parameter in trained.items()
        if settings.optim.name == "muon" and _is_muon_parameter(name, parameter)
    }
    other_parameters = [trained[name] for name in trained if name not in muon_parameters]
    optimizer = _create_optimizer(model, other_parameters, settings.optim)
    muon = ReferenceMuon(muon_parameters, settings.optim)
    routers = ReferenceRouters(model, settings.moe, updates_bias=not settings.lora.rank)
    balance_weight = settings.moe.balance_weight if settings.moe.balance == "loss" else 0

    def copy_tensors(select_tensor):
        tensors = {name: select_tensor(weight) for name, weight in model_parameters.items()}
        stored = convert_to_stored_format(model, tensors) if tensors else {}
        return stored | {
            name: select_tensor(weight).detach().clone() for name, weight in adapters.items()
        }

    losses, grad_norms, routing = [], [], []
    first_gradients = None
    position = 0
    for _ in range(settings.train.steps):
        batch_size = _get_batch_size(settings, position)
        rows = job.samples["train"].read_rows(range(position, position + batch_size), batch_size)
        position += batch_size
        routers.row_lengths = rows.lengths
        loss, _ = compute_loss(model, rows, routers.finish_row)
        balance_loss, loads = routers.finish_step()
        (loss + balance_loss * balance_weight).backward()
        first_gradients = first_gradients or copy_tensors(lambda weight: weight.grad)
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), settings.optim.clip or torch.inf)
        losses.append(loss.item())
        grad_norms.append(norm.item())
        routing.append((balance_loss, loads))
        optimizer.step()
        muon.step()
        optimizer.zero_grad()
        model.zero_grad()
    final_weights = copy_tensors(lambda weight: weight)
    return ReferenceResult(losses, grad_norms, first_gradients, final_weights, routing)


def assert_equal(settings, results_by_rank, tolerance=1e-5, compute_loss=compute_mean_loss):
    """Compare every step's loss and gradient norm, the first gradients, and the final weights."""
    reference = train_reference(settings, compute_loss)
    metrics = harness.read_metrics(settings["run.dir"])
    assert_close = functools.partial(torch.testing.assert_close, rtol=0, atol=tolerance)
    assert_close([line["loss"] for line in metrics], reference.losses)
    assert_close([line["grad_norm"] for line in metrics], reference.grad_norms)
    for key, expected in (("gradients", reference.gradients), ("weights", reference.weights)):
        slices_by_rank = (result[key] for result in results_by_rank)
        assert_close(assemble_in_stored_format(settings, slices_by_rank), expected)
    for line, (balance_loss, loads) in zip(metrics, reference.routing, strict=True):
        if loads:
            max_loads = [float(load.max() / load.mean()) for load in loads]
            assert_close(line["expert_load_max"], max_loads, atol=1e-4)
        if "balance_loss" in line:
            assert_close(line["balance_loss"], balance_loss.item())


def assert_near(settings, results_by_rank, tolerance):
    """For reduced precision, compare the first loss and each gradient's relative error."""
    reference = train_reference(settings)
    first_loss = harness.read_metrics(settings["run.dir"])[0]["loss"]
    assert abs(first_loss / reference.losses[0] - 1) < tolerance / 5
    slices_by_rank = (result["gradients"] for result in results_by_rank)
    gradients = assemble_in_stored_format(settings, slices_by_rank)
    min_norm = 1e-3 * reference.grad_norms[0]  # some gradients are zero except for rounding
    errors = {
        name: (gradients[name] - expected).norm() / expected.norm().clamp(min=min_norm)
        for name, expected in reference.gradients.items()
    }
    large_errors = {name: float(error) for name, error in errors.items() if not error < tolerance}
    assert not large_errors, large_errors
