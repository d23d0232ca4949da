"""Local SGD, compared with plain loops over unsharded `transformers` models."""

import copy
import itertools
import time
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import shardwright
from shardwright import InputError
from shardwright.runtime.control_channel import STOP_REQUEST
from shardwright.training.engine import TrainingEngine
from shardwright.training.local_sgd import strategies
from tests.support import harness, oracle

STEP_COUNT = 7
GLOBAL_BATCH = 6
LEARNING_RATE = 0.1
DILOCO = {"parallel.sync": "diloco", "sync.every": 2, "sync.fragments": 1, "sync.delay": 0}
STREAMED = {"parallel.sync": "diloco", "sync.every": 4, "sync.fragments": 2, "sync.delay": 2}
GOSSIP = {"parallel.sync": "gossip", "sync.every": 2}
SERVER = {"parallel.sync": "server", "sync.every": 2}
INT8 = {**STREAMED, "sync.deltas": "int8", "optim.name": "adamw", "optim.lr": 1e-3}
# Each case is (ranks, ranks per replica, overrides of the settings).
CASES = {
    "diloco": (3, 1, DILOCO),
    "gossip": (3, 1, GOSSIP),
    "streamed": (2, 1, STREAMED),
    "tp": (4, 2, {**STREAMED, "parallel.tp": 2}),
    "pp": (4, 2, {**GOSSIP, "parallel.pp": 2}),
    "ddp": (4, 2, {**DILOCO, "parallel.zero": 0}),
}
SUBLAYER_ORDER = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")


def get_execution_order(named_parameter):
    parts = named_parameter[0].split(".")
    if len(parts) > 3:
        return parts[1], parts[2], SUBLAYER_ORDER.index(parts[3])
    return (parts[1],)


def run_inner_step(models, samples, step):
    """Train each replica on its partition of the step's samples, and return the mean loss."""
    row_count = GLOBAL_BATCH // len(models)
    loss_sum, total_target_count = 0, 0
    for replica, model in enumerate(models):
        start = (step - 1) * GLOBAL_BATCH + replica * row_count
        rows = samples.read_rows(range(start, start + row_count), row_count)
        loss, target_count = oracle.compute_mean_loss(model, rows)
        model.zero_grad()
        loss.backward()
        torch.optim.SGD(model.parameters(), LEARNING_RATE).step()
        loss_sum += loss.item() * target_count
        total_target_count += target_count
    return loss_sum / total_target_count


def train_reference(settings, replica_count):
    """Return the final consensus weights, and the loss of each step."""
    outer_model = oracle.load_model(settings["model.source"])
    samples = harness.prepare_job(settings).samples["train"]
    models = [copy.deepcopy(outer_model) for _ in range(replica_count)]
    replica_weights = [
        {name: parameter.data for name, parameter in model.named_parameters()} for model in models
    ]
    outer_weights = dict(sorted(outer_model.named_parameters(), key=get_execution_order))
    outer_optimizer = torch.optim.SGD(outer_weights.values(), 0.7, momentum=0.9, nesterov=True)
    every = settings["sync.every"]
    fragment_count = settings.get("sync.fragments", 1)
    sizes = torch.tensor([parameter.numel() for parameter in outer_weights.values()])
    fragment_indices = (sizes.cumsum(0) - sizes / 2) * fragment_count // sizes.sum()
    fragment_by_name = dict(zip(outer_weights, fragment_indices.tolist(), strict=True))
    losses = []
    pending_updates = []  # (arrival step, weight, delta)

    def apply_pending_updates(step):
        for arrival_step, weight, delta in pending_updates:
            if arrival_step <= step:
                weight += delta
        pending_updates[:] = [update for update in pending_updates if update[0] > step]

    def average_weights(name):
        return sum(weights[name] for weights in replica_weights) / replica_count

    for step in range(1, STEP_COUNT + 1):
        losses.append(run_inner_step(models, samples, step))
        if settings["parallel.sync"] == "gossip":
            if step % every == 0:
                old_weights = copy.deepcopy(replica_weights)
                for replica, name in itertools.product(range(replica_count), outer_weights):
                    partner = strategies.select_partner(replica, replica_count, step // every - 1)
                    replica_weights[replica][name].lerp_(old_weights[partner][name], 0.5)
            continue
        apply_pending_updates(step if step < STEP_COUNT else torch.inf)
        due_names = [
            name
            for name, fragment in fragment_by_name.items()
            if step == STEP_COUNT
            or step % every == (fragment + 1) * every // fragment_count % every
        ]
        outer_optimizer.zero_grad()
        for name in due_names:
            outer_weights[name].grad = outer_weights[name].data - average_weights(name)
        outer_optimizer.step()
        for weights, name in itertools.product(replica_weights, due_names):
            delta = outer_weights[name].data - weights[name]
            pending_updates.append((step + settings["sync.delay"], weights[name], delta))
        apply_pending_updates(step)
    if settings["parallel.sync"] == "gossip":
        return {name: average_weights(name) for name in outer_weights}, losses
    return {name: parameter.data for name, parameter in outer_weights.items()}, losses


def train_with_slow_replica(world, settings, release_step):
    """Block rank 1 in its first step until rank 0 reaches `release_step`, its staleness limit.

    Return each step that this rank ran, with whether rank 1 had been released by then.
    """
    steps = []
    original_run_step = TrainingEngine.run_step

    def run_step(engine, optimizer, batches, step, *args):
        if world.rank == 1 and not steps:
            world.store.wait(["reached-limit"])
            time.sleep(0.5)  # gives rank 0 the time to exceed the limit, if it does not enforce it
            world.store.set("released", "")
        if world.rank == 0 and step == release_step:
            world.store.set("reached-limit", "")
        steps.append((step, world.store.check(["released"])))
        return original_run_step(engine, optimizer, batches, step, *args)

    with mock.patch.object(TrainingEngine, "run_step", run_step):
        harness.run_training(world, settings)
    return steps


def train_with_stop_request(world, settings):
    """One replica gets a stop request. The same command then runs again."""
    with harness.open_control_channel(world, True, False) as channel:
        if world.rank == 1:
            channel.send_request(STOP_REQUEST)
        result = harness.run_training(world, settings, channel)["result"]
    harness.run_training(world, settings)
    return result.interrupted, result.step


def push_ordered_deltas(world):
    """Push four deltas, in a known order, directly to a parameter server."""
    shard = mock.Mock(is_trained=True, replica_index=0, local=torch.tensor([1.0, 2.0, 3.0, 4.0]))
    settings = shardwright.Settings().replace({"sync.every": 1, "sync.delay": 0, "train.steps": 9})
    server = strategies.ParameterServerStrategy(
        mock.Mock(shards=[shard]), settings, torch.distributed.new_group()
    )
    responses = []
    for pushing_rank, delta in ((0, 0.2), (0, 0.4), (1, 1.0), (0, -0.6)):
        if world.rank == pushing_rank:
            shard.local -= delta
            server.handle_step_end(1)
            responses.append(shard.local[[0, 3]].tolist())
        world.barrier()
    server.update_consensus()
    server.close()
    return responses, server.consensus[0].item()


def push_with_delay(world):
    shard = mock.Mock(is_trained=True, replica_index=0, local=torch.ones(1))
    settings = shardwright.Settings().replace({"sync.every": 2, "sync.delay": 1, "train.steps": 9})
    single_rank_group, _ = torch.distributed.new_subgroups(1)
    model = mock.Mock(shards=[shard])
    server = strategies.ParameterServerStrategy(model, settings, single_rank_group)
    weights = []
    for step, delta in enumerate((0.5, 0.5, 1.0), 1):
        shard.local -= delta
        server.handle_step_end(step)
        weights.append(shard.local.item())
    return weights


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("local_sgd")


@pytest.fixture(scope="module")
def make_settings(inputs, root):
    source = str(harness.make_model(root / "model", tie_word_embeddings=True, num_hidden_layers=2))
    common = {
        **inputs,
        **harness.PLAIN_SGD,
        "model.source": source,
        "data.valid": inputs["data.train"],
        "train.steps": STEP_COUNT,
        "train.global_batch": GLOBAL_BATCH,
        "optim.warmup_steps": 0,
        "sync.replica_ranks": 1,
    }
    return lambda name, overrides: {**common, "run.dir": str(root / name), **overrides}


@pytest.fixture(scope="module")
def results(make_settings):
    def make_case(run_name, overrides):
        return harness.run_training, make_settings(run_name, overrides)

    cases_by_size = {3: {}, 2: {}, 4: {}}  # in order: "resized" resumes the run of three ranks
    for name, (rank_count, replica_ranks, overrides) in CASES.items():
        overrides = {**overrides, "sync.replica_ranks": replica_ranks}
        cases_by_size[rank_count][name] = make_case(name, overrides)
    cases_by_size[3]["before-resize"] = make_case("resized", {**INT8, "train.stop_after": 4})
    server_settings = make_settings("server", {**SERVER, "sync.staleness": 1})
    cases_by_size[2] |= {
        "resized": make_case("resized", INT8),
        "int8": make_case("int8", INT8),
        "fp32": make_case("fp32", {**INT8, "sync.deltas": "fp32"}),
        "stopped": (train_with_stop_request, make_settings("stopped", INT8)),
        "server": (train_with_slow_replica, server_settings, 4),
        "pushes": (push_ordered_deltas,),
        "delayed": (push_with_delay,),
    }
    cases_by_size[4]["server-tp"] = make_case(
        "server-tp", {**SERVER, "parallel.tp": 2, "sync.replica_ranks": 2}
    )
    all_results = harness.CaseResults()
    for rank_count, cases in cases_by_size.items():
        case_results = harness.run_on_ranks(rank_count, cases)
        all_results |= case_results
        all_results.errors |= case_results.errors
    return all_results


def read_final_checkpoint(root, name):
    return harness.read_checkpoint(root / name / f"checkpoints/step-{STEP_COUNT}")


@pytest.mark.parametrize("name", CASES)
def test_strategy_equals_its_reference(results, make_settings, root, tmp_path, name):
    rank_count, replica_ranks, overrides = CASES[name]
    result = results[name][0]["result"]
    settings = make_settings("unused", {**overrides, "sync.replica_ranks": replica_ranks})
    expected_weights, expected_losses = train_reference(settings, rank_count // replica_ranks)
    export = shardwright.export(root / name, tmp_path, dtype="float32")
    weights = load_file(export / "model.safetensors")
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=1e-5)
    losses = [line["loss"] for line in harness.read_metrics(root / name)]
    assert losses == pytest.approx(expected_losses, abs=1e-5)
    samples = harness.prepare_job(settings).samples["valid"]
    rows = samples.read_rows(range(samples.samples_per_epoch), samples.samples_per_epoch)
    expected_valid_loss, _ = oracle.compute_mean_loss(oracle.load_model(export), rows)
    assert result.valid_loss == pytest.approx(expected_valid_loss.item(), abs=1e-5)


def test_server_applies_each_push_on_arrival(results):
    (first_rank_responses, consensus), (second_rank_responses, _) = results["pushes"]
    weight = 1.0
    momentum = 0.0
    expected_responses = []
    for first_delta, second_delta in ((0.2, 0.4), (1.0, -0.6)):
        weight -= 0.7 * first_delta / 2
        expected_responses.append([weight, weight + 3])
        momentum = 0.9 * momentum + (first_delta + second_delta) / 2
        weight -= 0.7 * (second_delta / 2 + 0.9 * momentum)
        expected_responses.append([weight, weight + 3])
    responses = [*first_rank_responses[:2], *second_rank_responses, first_rank_responses[2]]
    torch.testing.assert_close(responses, expected_responses, rtol=0, atol=1e-6)
    assert consensus == pytest.approx(weight, abs=1e-6)


def test_steps_during_a_pending_push_are_preserved(results):
    # The response to the delta of 1 is 1 - 0.7 x 1.9, and the replica has moved by 1 meanwhile.
    assert results["delayed"] == [pytest.approx([0.5, 0.0, -1.33])] * 2


def test_fast_replica_takes_more_work_within_the_staleness_limit(results, root):
    fast_steps, slow_steps = results["server"]
    all_steps = list(range(1, STEP_COUNT + 1))
    assert sorted(step for step, _ in fast_steps + slow_steps) == sorted(all_steps * 2)
    assert [step for step, is_released in fast_steps if not is_released] == [1, 2, 3, 4, 3, 4]
    for name in ("server", "server-tp"):
        assert [line["step"] for line in harness.read_metrics(root / name)] == all_steps
    # This asserts that the replicated weights of the first replica's two ranks are equal.
    harness.assemble_tensors(rank["weights"] for rank in results["server-tp"][:2])


def test_stop_and_resume_are_bit_identical_in_every_replica(results, root):
    assert results["stopped"] == [(True, 4)] * 2
    expected = read_final_checkpoint(root, "int8")
    harness.assert_identical(read_final_checkpoint(root, "stopped"), expected)
    slots = {key.partition("/")[0] for key in expected}
    assert {"weights", "outer", "exp_avg", "replica-1.exp_avg", "replica-0.residual"} <= slots


def test_fewer_replicas_resume_from_the_consensus(results, root):
    assert results["resized"][0]["result"].finished
    initial_weights = harness.assemble_tensors([results["resized"][1]["initial"]])
    consensus = {
        key.removeprefix("weights/"): tensor
        for key, tensor in harness.read_checkpoint(root / "resized/checkpoints/step-4").items()
        if key.startswith("weights/")
    }
    harness.assert_identical(initial_weights, consensus)


def test_int8_deltas_have_a_small_error_that_is_kept_as_a_residual(results, root):
    assert results["int8"] and results["fp32"]
    int8_state = read_final_checkpoint(root, "int8")
    fp32_state = read_final_checkpoint(root, "fp32")
    key = "weights/embed_tokens.weight"
    assert 0 < (int8_state[key] - fp32_state[key]).abs().max() < 1e-3
    x = torch.randn(1000)
    error = strategies.dequantize_blocks(strategies.quantize_blocks(x), 1000) - x
    assert error.abs().max() <= x.abs().max() / 254 + 1e-7
    residual = int8_state["replica-0.residual/embed_tokens.weight"]
    assert 0 < residual.abs().max() < 1e-4


@pytest.mark.parametrize("replica_count", range(1, 10))
def test_gossip_pairs_are_mutual_and_cover_all_replicas(replica_count):
    replicas = range(replica_count)
    partners_by_round = [
        [strategies.select_partner(replica, replica_count, round_index) for replica in replicas]
        for round_index in range(replica_count)
    ]
    for replica in replicas:
        assert all(partners[partners[replica]] == replica for partners in partners_by_round)
        assert {replica, *(partners[replica] for partners in partners_by_round)} == set(replicas)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"checkpoint.every": 3}, "multiple of sync.every = 2 .* such as 4"),
        ({"sync.fragments": 3}, "too short for sync.fragments = 3"),
        ({"parallel.ranks": 3, "sync.replica_ranks": 2}, "does not divide the 3 ranks"),
        ({"parallel.ranks": 8}, "6 samples, fewer than the 8 replicas"),
        ({"train.offload": "disk"}, "does not work with parallel.sync = diloco"),
    ],
)
def test_invalid_settings_are_rejected(make_settings, overrides, message):
    with pytest.raises(InputError, match=message):
        shardwright.train(make_settings("invalid", {**DILOCO, **overrides}))


def test_planner_suggests_local_sgd_but_never_selects_it():
    fast_network = {
        "model.source": "1b",
        "cluster.device": "h100",
        "cluster.hosts": 2,
        "train.global_batch": 64,
    }
    slow_network = {**fast_network, "cluster.network": "ethernet", "cluster.network_gbps": 0.1}
    assert "parallel.sync" not in shardwright.make_plan(fast_network).why
    plan = shardwright.make_plan(slow_network)
    diloco_plan = shardwright.make_plan({**slow_network, "parallel.sync": "diloco"})
    assert "parallel.sync = diloco" in plan.why
    assert "parallel.sync" not in plan.layouts[0].settings
    assert diloco_plan.layouts[0].tokens_per_second > 5 * plan.layouts[0].tokens_per_second
