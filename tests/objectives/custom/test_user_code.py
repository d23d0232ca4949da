"""Hooks, parameter writes and use of the module between steps, against one process."""

import copy
import functools

import cloudpickle
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import shardwright
from shardwright import InputError
from shardwright.job.custom_task import CustomTask, DatasetSampler
from shardwright.job.preparation import prepare_custom_training
from shardwright.kernels.checksum import compute_device_checksum
from shardwright.objectives.custom.parameter_hooks import collect_parameter_hooks
from shardwright.settings.load import load_settings
from shardwright.training import tasks
from shardwright.training.callbacks.base import Rollback
from tests.support import harness, oracle

STEP_COUNT, BATCH_SIZE, LEARNING_RATE = 4, 5, 0.1
SETTINGS = harness.PLAIN_SGD | {"train.steps": STEP_COUNT, "train.global_batch": BATCH_SIZE}
SETTINGS |= {"train.precision": "fp32", "optim.warmup_steps": 0, "model.source": "model"}
SETTINGS |= {"train.device": "cpu", "recovery.check_every": 2}
# On two ranks, micro-batches of one sample leave one of six empty.
LAYOUTS = {
    "zero-0": {"parallel.zero": 0},
    "zero-1": {"parallel.zero": 1, "train.micro_batch": 1},
    "zero-3": {"parallel.zero": 3, "train.micro_batch": 2, "train.offload": "disk"},
}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(2)))
        self.head, self.gain = nn.Linear(3, 1), nn.Parameter(torch.tensor(1.5))
        self.register_buffer("offset", torch.zeros(1))
        self.register_buffer("shift", torch.zeros(1), persistent=False)
        self.register_buffer("sparse", torch.eye(2).to_sparse(), persistent=False)
        self.register_buffer("empty", torch.zeros(0))
        self.temperature, self.options = 1.0, {"scale": torch.ones(1)}

    def forward(self, x):
        output = self.gain * self.head(self.blocks(x + self.shift)) + self.offset
        return output * self.options["scale"] / self.temperature * (1 if self.training else 0.5)


def make_dataset():
    features = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
    return TensorDataset(features, features.sum(1, keepdim=True))


def compute_loss(model, batch):
    return (model(batch[0]) - batch[1]).square().sum(), len(batch[0])


class Scenario:
    """A user's script. `edit` is what its own loop does after each step."""

    edit = None
    settings = ()

    def __init__(self):
        torch.manual_seed(0)
        self.model, self.dataset = self.build_model(), make_dataset()

    def build_model(self):
        return Network()

    def compute_loss(self, model, batch):
        return compute_loss(model, batch)


class GradientHooks(Scenario):
    def build_model(self):
        model, mask = Network(), torch.eye(3)
        weight = model.blocks[0][0].weight
        weight.data.mul_(mask)
        weight.register_hook(lambda gradient: gradient * mask)
        weight.register_hook(lambda gradient: gradient.clamp(-0.2, 0.2))
        model.gain.register_hook(lambda gradient: gradient.sign() + model.gain.detach())
        model.head.weight.register_hook(lambda gradient: gradient / gradient.norm())

        def center_and_shrink(parameter):
            parameter.grad -= parameter.grad.mean()
            parameter.mul_(0.9)

        model.blocks[1][0].bias.register_post_accumulate_grad_hook(center_and_shrink)
        return model


class ModuleHooks(Scenario):
    """The hooks write to objects outside the model, from which the loss reads."""

    def build_model(self):
        model, self.outputs = Network(), {}
        model.blocks[0].register_forward_hook(self.save_output)
        model.blocks[1].register_forward_hook(functools.partial(self.save_in, self.outputs))
        return model

    def save_output(self, module, inputs, output):
        self.output = output

    @staticmethod
    def save_in(outputs, module, inputs, output):
        outputs["last"] = output

    def compute_loss(self, model, batch):
        total, count = compute_loss(model, batch)
        return total + (self.output * self.outputs["last"]).sum(), count


class BackwardHooks(Scenario):
    """The hooks read parameters and change gradients, and their clamp changes no value."""

    def build_model(self):
        def scale_gradient(module, gradients, *_):
            for parameter in module.parameters():
                parameter.data.clamp_(-9, 9)
            return (2 * gradients[0],)

        model = Network()
        model.blocks[1].register_full_backward_hook(scale_gradient)
        model.blocks[1][0].register_full_backward_pre_hook(scale_gradient)
        model.blocks[0].register_forward_hook(self.register_activation_hook)
        return model

    @staticmethod
    def register_activation_hook(module, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda gradient: 3 * gradient)


class CallInBackward(torch.autograd.Function):
    """The identity. Its backward calls `callback`, and doubles the gradient."""

    @staticmethod
    def forward(ctx, x, callback):
        ctx.callback = callback
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.callback()
        return 2 * gradient, None


class FunctionBackward(Scenario):
    """An autograd function in a block clamps a parameter in backward, which changes no value."""

    def build_model(self):
        def apply_function(layer, inputs, output):
            weight = layer.weight
            return CallInBackward.apply(output, lambda: self.access_weight(weight))

        model = Network()
        model.blocks[1][0].register_forward_hook(apply_function)
        return model

    def access_weight(self, weight):
        weight.data.clamp_(-9, 9)


class ClampInLoss(Scenario):
    def compute_loss(self, model, batch):
        for parameter in model.blocks.parameters():
            parameter.data.clamp_(-0.3, 0.3)
        for weight in (model.head.weight, model.blocks[0][0].weight):
            weight.data = weight.data * 0.9
        with torch.no_grad():
            model.gain.mul_(0.95)
            model.head.bias -= 0.1
        return compute_loss(model, batch)


class WriteInBlock(Scenario):
    def build_model(self):
        def shrink(layer, inputs):
            layer.weight.data = layer.weight.data * 0.9
            with torch.no_grad():
                layer.bias.mul_(0.8)

        model = Network()
        model.blocks[1][0].register_forward_pre_hook(shrink)
        return model


class RecomputedAssignment(Scenario):
    """The assignment changes no value, and recompute repeats it during backward."""

    settings = (("train.recompute", "full"),)

    def build_model(self):
        def clamp(layer, inputs):
            layer.weight.data = layer.weight.data.clamp(-9, 9)

        model = Network()
        model.blocks[1][0].register_forward_pre_hook(clamp)
        return model


def update_teacher(model):
    for teacher, student in zip(
        model.teacher.parameters(), model.student.parameters(), strict=True
    ):
        teacher.data.mul_(0.7).add_(student.data, alpha=0.3)


class Distillation(Scenario):
    def build_model(self):
        return nn.ModuleDict({"student": Network(), "teacher": Network().requires_grad_(False)})

    def compute_loss(self, model, batch):
        return compute_loss(model.student, (batch[0], batch[1] + model.teacher(batch[0])))


class TeacherInLoss(Distillation):
    def compute_loss(self, model, batch):
        update_teacher(model)
        return super().compute_loss(model, batch)


class TeacherInOwnLoop(Distillation):
    def compute_loss(self, model, batch):
        teacher, student = (list(part.blocks.parameters()) for part in model.values())
        with torch.no_grad():
            torch._foreach_lerp_(teacher[:2], student[:2], 0.3)
            teacher[2].lerp_(student[2], 0.3)
            teacher[3].detach().add_(student[3])
        return super().compute_loss(model, batch)

    def edit(self, step):
        pass


class TeacherBetweenSteps(Distillation):
    def edit(self, step):
        update_teacher(self.model)
        self.model.student.head.weight.data.clamp_(-0.4, 0.4)


class EditsBetweenSteps(Scenario):
    def edit(self, step):
        model = self.model
        model.temperature += 0.25
        model.options["scale"] *= 0.9
        model.offset = model.offset + 0.1
        model.shift.data.add_(0.2)
        model.train(step != 2)
        model.head.requires_grad_(step != 1)
        if step == 1:
            self.handles = [
                model.blocks[0].register_forward_hook(lambda module, inputs, output: -output),
                model.gain.register_hook(lambda gradient: 3 * gradient),
            ]
        if step == 3:
            for handle in self.handles:
                handle.remove()
        model(torch.ones(3)).backward()  # leaves gradients, which no step may use


class EditAfterLastStep(Scenario):
    def edit(self, step):
        if step == STEP_COUNT:
            self.model.head.weight.data.neg_()


class NonFiniteSample(Scenario):
    """Only the first step has it."""

    def __init__(self):
        super().__init__()
        self.dataset.tensors[0][DatasetSampler(self.dataset, 0).get_dataset_index(0)] = torch.nan


class BatchDependentWrite(Scenario):
    def compute_loss(self, model, batch):
        model.head.bias.data.add_(batch[1].mean())
        return compute_loss(model, batch)


class WriteThroughView(Scenario):
    def compute_loss(self, model, batch):
        model.head.weight.detach()[0].mul_(0.9)
        return compute_loss(model, batch)


class HookInLoss(Scenario):
    def compute_loss(self, model, batch):
        model.blocks[0][0].weight.register_hook(torch.zeros_like)
        return compute_loss(model, batch)


class RecomputedWrite(WriteInBlock):
    settings = (("train.recompute", "full"),)


class ExternalTeacher(Scenario):
    def build_model(self):
        self.teacher = Network()
        return Network()

    def compute_loss(self, model, batch):
        self.teacher.head.weight.data.lerp_(model.head.weight.data, 0.1)
        return compute_loss(model, batch)


class StaleClosure(Scenario):
    def compute_loss(self, model, batch):
        with torch.no_grad():
            targets = self.model(batch[0])
        return compute_loss(model, (batch[0], targets))


class OptimizerInBackward(Scenario):
    def build_model(self):
        model = Network()
        model.gain.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
        return model


class WriteInBackwardHook(Scenario):
    def build_model(self):
        def shrink(layer, *_):
            layer.weight.data.mul_(0.9)

        model = Network()
        model.head.register_full_backward_hook(shrink)
        return model


class WriteInBackwardHookOfActivation(Scenario):
    def compute_loss(self, model, batch):
        def shrink(gradient):
            model.gain.data.mul_(0.9)

        total, count = compute_loss(model, batch)
        total.register_hook(shrink)
        return total, count


class ViewWriteInBackwardPreHook(Scenario):
    settings = (("parallel.zero", 3),)

    def build_model(self):
        def shrink(layer, _):
            layer.bias.detach()[0].mul_(0.9)

        model = Network()
        model.blocks[1][0].register_full_backward_pre_hook(shrink)
        return model


class WriteInFunctionBackward(FunctionBackward):
    settings = (("parallel.zero", 3),)

    def access_weight(self, weight):
        weight.data.mul_(0.9)


class ViewWriteInFunctionBackward(Scenario):
    def compute_loss(self, model, batch):
        total, count = compute_loss(model, batch)
        return CallInBackward.apply(total, lambda: model.head.bias.detach()[0].mul_(0.9)), count


class ReplacedModule(Scenario):
    def edit(self, step):
        self.model.head = nn.Linear(3, 1)


class UnfrozenParameter(Distillation):
    def edit(self, step):
        self.model.teacher.head.requires_grad_(True)


SCENARIOS = [GradientHooks, ModuleHooks, ClampInLoss, WriteInBlock, TeacherInLoss, NonFiniteSample]
SCENARIOS += [TeacherInOwnLoop, TeacherBetweenSteps, EditsBetweenSteps, EditAfterLastStep]
SCENARIOS += [RecomputedAssignment, BackwardHooks, FunctionBackward]
ERRORS = {
    BatchDependentWrite: "writes to head.bias values that differ",
    WriteThroughView: "write to head.weight.data",
    HookInLoss: "registers a hook on a shard of blocks.0.0.weight",
    RecomputedWrite: "recompute would do twice",
    ExternalTeacher: "make its module part of the model",
    StaleClosure: "through a closure",
    OptimizerInBackward: "a hook on gain removes its gradient",
    ReplacedModule: "head was added, removed, replaced or resized",
    UnfrozenParameter: "was frozen when the run started",
    WriteInBackwardHook: "backward hook writes to head.weight",
    WriteInBackwardHookOfActivation: "backward hook writes to gain",
    ViewWriteInBackwardPreHook: "backward hook writes to blocks.1.0.bias",
    WriteInFunctionBackward: "writes to blocks.1.0.weight, and the write would be lost",
    ViewWriteInFunctionBackward: "writes to head.bias, and the write would be lost",
}


def train_in_one_process(scenario):
    """Return the gradient norm of each step, and the state after each step and its edit."""
    model, order, norms, states = scenario.model, DatasetSampler(scenario.dataset, 0), [], []
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for step in range(1, STEP_COUNT + 1):
        indices = [order.get_dataset_index((step - 1) * BATCH_SIZE + n) for n in range(BATCH_SIZE)]
        optimizer.zero_grad()
        total, count = scenario.compute_loss(model, scenario.dataset[indices])
        (total / count).backward()
        norm = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
        norms.append(norm.item())
        if norm.isfinite():
            optimizer.step()
        if scenario.edit:
            scenario.edit(step)
        states.append(copy.deepcopy(model.state_dict()))
    return norms, states


def train_on_ranks(world, scenario_class, settings, editing_ranks=(0, 1), rolls_back=False):
    """Do what `fit` or `start` does. Return the states between steps, or an error's message."""
    scenario, states = scenario_class(), []
    task = CustomTask(scenario.model, scenario.compute_loss, has_own_loop=bool(scenario.edit))
    if not scenario.edit:
        task.parameter_hooks = collect_parameter_hooks(scenario.model)
        task = cloudpickle.loads(cloudpickle.dumps(task))
    requested = load_settings(settings, dict(scenario.settings))
    job = prepare_custom_training(
        requested, task, scenario.dataset, Subset(scenario.dataset, range(3))
    )
    world.barrier()
    try:
        with (
            harness.open_control_channel(world, has_memory_directory=False) as channel,
            tasks.open_trainer(world, job, channel) as trainer,
        ):
            if not scenario.edit:
                return trainer.train()
            if rolls_back:
                roll_back_once(trainer, after_step=3)
            session = shardwright.Session(trainer)
            for batches in session:
                step = session.step(*batches)["step"]
                if world.rank in editing_ranks and step == session.done:
                    scenario.edit(step)
                states.append(copy.deepcopy(scenario.model.state_dict()))
            session.end()
    except InputError as error:
        return str(error)
    return states


def roll_back_once(trainer, after_step):
    check_step = trainer.integrity_checker.check_step

    def fail_check(result):
        rollback = check_step(result)
        return Rollback(0, "a test") if trainer.progress.step == after_step else rollback

    trainer.integrity_checker.check_step = fail_check


def train_with_global_backward_hook(world, settings):
    def shrink_head(module, *_):
        if isinstance(module, nn.Linear) and module.out_features == 1:
            module.weight.data.mul_(0.9)

    with nn.modules.module.register_module_full_backward_hook(shrink_head):
        return train_on_ranks(world, Scenario, settings)


class BatchCounter(Scenario):
    """A batch of one sample leaves rank 0 with padding only."""

    def build_model(self):
        return nn.Sequential(nn.Unflatten(1, (1, 3)), nn.BatchNorm1d(1), nn.Linear(3, 1))


def regroup_batches(world, settings):
    scenario = Scenario()
    task = CustomTask(scenario.model, compute_loss, has_own_loop=True)
    job = prepare_custom_training(load_settings(settings, {}), task, scenario.dataset, None)
    world.barrier()
    with (
        harness.open_control_channel(world, has_memory_directory=False) as channel,
        tasks.open_trainer(world, job, channel) as trainer,
    ):
        session = shardwright.Session(trainer)
        for batches in session:
            session.step([torch.cat(column) for column in zip(*batches, strict=True)])
        session.end()
    return scenario.model.state_dict()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("user_code")


@pytest.fixture(scope="module")
def results(root):
    def get_settings(name, layout="zero-1", **changes):
        return SETTINGS | LAYOUTS[layout] | changes | {"run.dir": str(root / name)}

    cases = {}
    for scenario in SCENARIOS:
        for layout in LAYOUTS:
            name = f"{scenario.__name__}-{layout}"
            cases[name] = train_on_ranks, scenario, get_settings(name, layout)
    teacher = train_on_ranks, TeacherBetweenSteps
    for stop_step in (1, 2):
        settings = get_settings("resumed", **{"checkpoint.every": 1})
        cases[f"stopped-{stop_step}"] = *teacher, settings | {"train.stop_after": stop_step}
    cases["resumed"] = *teacher, get_settings("resumed")
    cases["one rank edits"] = *teacher, get_settings("one-rank"), (1,)
    cases["rollback"] = *teacher, get_settings("rollback"), (0, 1), True
    cases["regrouped"] = regroup_batches, get_settings("regrouped")
    padded = get_settings("padded", **{"train.global_batch": 1, "parallel.zero": 1})
    cases["padded"] = train_on_ranks, BatchCounter, padded
    for scenario in ERRORS:
        cases[scenario.__name__] = train_on_ranks, scenario, get_settings(scenario.__name__)
    cases["global hook"] = train_with_global_backward_hook, get_settings("global-hook")
    return harness.run_on_ranks(2, cases)


def assert_states_match(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_user_code_acts_as_in_one_process(results, root, scenario, layout):
    name = f"{scenario.__name__}-{layout}"
    assert not isinstance(results[name][0], str), results[name][0]
    expected_norms, expected_states = train_in_one_process(scenario())
    norms = [
        torch.nan if "skipped" in line else line["grad_norm"]
        for line in harness.read_metrics(root / name)
    ]
    assert norms == pytest.approx(expected_norms, rel=1e-5, nan_ok=True)
    saved_model = shardwright.load(scenario().model, root / name)
    assert_states_match(saved_model.state_dict(), expected_states[-1])
    if scenario.edit:
        for states in results[name]:
            assert_states_match(states, expected_states)
    assert not (root / name / "logs/events.jsonl").exists()  # no replay has differed


def test_resume_keeps_edits_that_followed_the_saved_step(results):
    states = [*results["stopped-1"][0], *results["stopped-2"][0], *results["resumed"][0]]
    assert_states_match(states, train_in_one_process(TeacherBetweenSteps())[1])


def test_edit_on_one_rank_reaches_all(results):
    assert_states_match(
        results["one rank edits"][1], train_in_one_process(TeacherBetweenSteps())[1]
    )


def test_rollback_to_step_zero_restores_initial_weights(results):
    _, _, rolled_back, *repeated = results["rollback"][0]
    assert_states_match(rolled_back, TeacherBetweenSteps().model.state_dict())
    assert_states_match(repeated, train_in_one_process(TeacherBetweenSteps())[1])


def test_regrouped_batches_contain_no_padding(results):
    assert_states_match(results["regrouped"][0], train_in_one_process(Scenario())[1][-1])


def test_rank_with_only_padding_does_not_affect_buffers(results, root):
    assert results["padded"][0].finished
    scenario = BatchCounter()
    for position in range(STEP_COUNT):
        scenario.model(
            scenario.dataset[[DatasetSampler(scenario.dataset, 0).get_dataset_index(position)]][0]
        )
    saved_model = shardwright.load(BatchCounter().model, root / "padded")
    assert_states_match(dict(saved_model.named_buffers()), dict(scenario.model.named_buffers()))


@pytest.mark.parametrize("scenario", ERRORS)
def test_code_that_cannot_act_as_in_one_process_is_refused(results, scenario):
    assert all(ERRORS[scenario] in message for message in results[scenario.__name__])


def test_write_in_a_global_backward_hook_is_refused(results):
    assert all("hook writes to head.weight" in message for message in results["global hook"])


def test_generate_between_steps_uses_current_weights(inputs, tmp_path):
    def compute_language_loss(model, ids):
        return model(ids, labels=ids).loss * len(ids), len(ids)

    def generate_logits(model):
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(ids[:1], **options).logits

    ids = torch.arange(3, 33).view(BATCH_SIZE, -1)
    model, reference = (oracle.load_model(inputs["model.source"]) for _ in range(2))
    optimizer = torch.optim.SGD(reference.parameters(), LEARNING_RATE)
    settings = SETTINGS | {"run.dir": tmp_path / "run"}
    with shardwright.start(model, ids, compute_language_loss, settings) as session:
        for batches in session:
            session.step(*batches)
            optimizer.zero_grad()
            reference(ids, labels=ids).loss.backward()
            optimizer.step()
            torch.testing.assert_close(generate_logits(model), generate_logits(reference))
    assert session.result.finished


def test_device_checksum_detects_negation_and_permutation():
    values = torch.linspace(-4, 5, 3001)
    variants = values, -values, values.flip(0), values.roll(1024), values.clamp(max=3)
    assert len({compute_device_checksum(x.view(torch.uint8)) for x in variants}) == len(variants)
