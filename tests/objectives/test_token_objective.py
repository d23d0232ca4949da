"""A custom objective under every layout, and several engines in one process."""

import runpy

import pytest
import torch
import torch.nn.functional as F

import shardwright
from shardwright import InputError
from shardwright.optim.optimizer import Optimizer
from shardwright.training import restore
from shardwright.training.engine_factory import create_decoder_engine
from shardwright.training.layout_selection import select_layout
from tests.support import harness, oracle
from tests.support.layout_cases import create_case_runner, make_layout_case

EXAMPLE = harness.PROJECT_ROOT / "examples/sequence_objective.py"


def create_objective():
    return runpy.run_path(str(EXAMPLE))["SequenceWeightedLikelihood"]()


def compute_reference_loss(model, rows, after_row):
    """The example's loss with `transformers`, one document at a time."""
    losses = []
    for row in oracle.split_documents(rows):
        for tokens, targets in row:
            logits = model(tokens[None]).logits[0]
            if (targets >= 0).any():
                losses.append(F.cross_entropy(logits, targets))
        after_row()
    return torch.stack(losses).mean(), len(losses)


def train_with_objective(world, settings):
    return harness.run_training(world, settings, objective=create_objective())


def resume_with_other_objectives(world, settings):
    """Return the errors of resuming without the objective, and of adding it to a plain run."""
    errors = []
    for name, (first, second) in {"dropped": (True, False), "added": (False, True)}.items():
        run = settings | {"run.dir": f"{settings['run.dir']}-{name}", "checkpoint.every": 1}
        objectives = [create_objective() if is_custom else None for is_custom in (first, second)]
        harness.run_training(world, run | {"train.stop_after": 1}, objective=objectives[0])
        with pytest.raises(InputError) as error:
            harness.run_training(world, run, objective=objectives[1])
        errors.append(str(error.value))
    harness.run_training(
        world,
        settings | {"train.stop_after": 1, "checkpoint.every": 1},
        objective=create_objective(),
    )
    result = harness.run_training(
        world, settings | {"checkpoint.every": 1}, objective=create_objective()
    )
    return errors, result["result"].finished


def train_two_engines_alternately(world, settings):
    """Return each engine's losses. Their tp and cp groups have different members."""
    layouts = [
        {"parallel.tp": 2, "parallel.cp": 2, "parallel.pp": 1},
        {"parallel.tp": 4, "parallel.cp": 1, "parallel.pp": 1},
        {"parallel.tp": 1, "parallel.cp": 2, "parallel.pp": 2, "parallel.schedule": "zero-bubble"},
    ]
    runs = []
    for changes in layouts:
        job = harness.prepare_job(settings | changes)
        engine = create_decoder_engine(world, select_layout(world, job, 0), job.model.config)
        restore.load_initial_state(engine, None, job, None)
        runs.append((engine, Optimizer(engine.model, engine.settings), []))
    for step in range(3):
        for engine, optimizer, losses in runs:
            batches = engine.prepare_batches(
                job.samples["train"], step * settings["train.global_batch"]
            )
            losses.append(
                engine.run_step(optimizer, batches, step + 1, settings["optim.lr"])().loss
            )
    return [losses for _, _, losses in runs]


LAYOUTS = {
    "zero3": make_layout_case(zero=3),
    "tp-zero3": make_layout_case("gemma2", tp=2, zero=3),
    "tp-ring": make_layout_case("qwen3", tp=2, cp=2, tied=True),
    "ulysses-pp": make_layout_case(cp=2, cp_method="ulysses", pp=2),
    "zero-bubble": make_layout_case(tp=2, pp=2, schedule="zero-bubble", zero=3, tied=True),
    "experts": make_layout_case("mixtral", ep=2, cp=2, moe__balance_weight=0.1),
    "lora": make_layout_case(tp=2, zero=3, lora__rank=2),
}
CASES = {name: (4, case | {"run": train_with_objective}) for name, case in LAYOUTS.items()}
CASES["resume"] = 4, make_layout_case(zero=1) | {"run": resume_with_other_objectives}
CASES["engines"] = 4, make_layout_case() | {"run": train_two_engines_alternately}


@pytest.fixture(scope="module")
def runs(inputs, tmp_path_factory):
    return create_case_runner(CASES, inputs, tmp_path_factory.mktemp("objectives"))


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_custom_objective_equals_one_process(runs, name):
    oracle.assert_equal(*runs(name), compute_loss=compute_reference_loss)


def test_a_run_resumes_only_with_the_same_objective(runs):
    errors, is_finished = runs("resume")[1][0]
    assert is_finished
    assert ["the objective has changed" in error for error in errors] == [True, True]


def test_engines_on_different_meshes_work_in_one_process(runs):
    settings, results = runs("engines")
    expected = oracle.train_reference(settings).losses
    for losses in results[0]:
        assert losses == pytest.approx(expected, abs=1e-5)


def test_train_and_evaluate_take_an_objective(inputs, tmp_path):
    settings = {**inputs, "run.dir": str(tmp_path), "parallel.ranks": 2, "parallel.tp": 2}
    settings |= {"data.valid": inputs["data.train"], "optim.lr": 0.0, "train.steps": 1}
    result = shardwright.train(settings, objective=create_objective())
    samples = harness.prepare_job({**settings, "run.dir": "/nonexistent"}).samples["valid"]
    rows = samples.read_rows(range(samples.samples_per_epoch), samples.samples_per_epoch)
    expected, count = compute_reference_loss(
        oracle.load_model(inputs["model.source"]), rows, lambda: None
    )
    assert result.valid_loss == pytest.approx(expected.item(), abs=1e-5)
    evaluated = shardwright.evaluate(settings, objective=create_objective())
    assert (evaluated.loss, evaluated.tokens) == (pytest.approx(result.valid_loss), count)


def test_an_objective_that_cannot_run_is_refused_before_ranks_start(inputs, tmp_path):
    settings = {**inputs, "run.dir": str(tmp_path)}
    with pytest.raises(InputError, match="instance of a subclass of TokenObjective"):
        shardwright.train(settings, objective=type(create_objective()))
    with pytest.raises(InputError, match="cuda_graphs"):
        shardwright.train(settings | {"train.cuda_graphs": "on"}, objective=create_objective())
