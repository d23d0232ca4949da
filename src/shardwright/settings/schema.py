"""Every setting, with its type, default and description.

The descriptions are the text of `--help` and of docs/settings.md, which docs/make_settings.py
generates.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

from pydantic import ModelWrapValidatorHandler, ValidationError, model_validator
from pydantic.fields import FieldInfo

from shardwright.settings.cluster import ClusterSettings
from shardwright.settings.data import DataSettings
from shardwright.settings.fields import (
    Count,
    NonEmptyString,
    SettingsSection,
    StringList,
    define_optional_setting,
    define_setting,
    get_unset_description,
)
from shardwright.settings.log import LogSettings
from shardwright.settings.other_trainers import suggest_equivalent


class RunSettings(SettingsSection):
    """The run directory, the random seed, and the checkpoint that a run branches from."""

    dir: NonEmptyString = define_optional_setting(
        "", "The run directory, which holds checkpoints, logs and metrics.", "runs/MODEL-HASH"
    )
    seed: int = define_setting(
        0, "The random seed for the initial weights, the sample order and dropout.", ge=0, lt=2**63
    )
    from_: NonEmptyString = define_optional_setting(
        "", "A checkpoint or run directory to branch from.", "none", alias="from"
    )


class ModelSettings(SettingsSection):
    """The model, its initial weights, and which of its parameters are trained."""

    source: NonEmptyString = define_optional_setting(
        "", "A preset, a hub name or a directory with a config.json.", "required"
    )
    revision: NonEmptyString = define_optional_setting(
        "", "A hub branch, tag or commit. The run records the commit.", "the default branch"
    )
    init: Literal["auto", "random"] = define_setting(
        "auto", "Weight initialization. With random, the source's weights are ignored."
    )
    dropout: float = define_setting(
        0.0, "The dropout probability on the outputs of attention and of the MLP.", ge=0, lt=1
    )
    freeze: StringList = define_optional_setting(
        [], "Name patterns of the parameters that are not trained.", "none"
    )
    blocks: StringList = define_optional_setting(
        [],
        "For a model that is not of a native architecture: the class names of its blocks, or none.",
        "detected",
    )


class LoraSettings(SettingsSection):
    """Low-rank adaptation (LoRA)."""

    rank: int = define_optional_setting(
        0, "The LoRA rank. If it is set, only the adapters are trained.", "none", ge=1, le=4096
    )
    alpha: float = define_optional_setting(
        0.0, "The LoRA alpha. Adapter outputs are scaled by alpha / rank.", "2 x rank", gt=0
    )
    targets: StringList = define_optional_setting(
        [], "The target modules: the linear layers that get adapters.", "all but routed experts"
    )


class MoeSettings(SettingsSection):
    """Load balancing and capacity in mixture-of-experts (MoE) layers."""

    balance: Literal["loss", "bias", "none"] = define_optional_setting(
        "none",
        "The load balancing method: an auxiliary loss, or a routing bias for each expert.",
        "bias for DeepSeek, else loss",
    )
    balance_weight: float = define_optional_setting(
        0.0,
        "The coefficient of the auxiliary load balancing loss.",
        "the config's (or 0.001) x experts per token",
        ge=0,
    )
    bias_rate: float = define_setting(
        0.001, "The step size of the update of an expert's routing bias.", ge=0
    )
    capacity_factor: float = define_optional_setting(
        0.0,
        "An expert's token limit in a sequence, as a multiple of its load under uniform routing.",
        "no limit",
        gt=0,
    )
    kernel: Literal["pytorch", "triton"] = define_optional_setting(
        "pytorch",
        "The kernels of the routed experts on a GPU. Triton's fuse the gather and SwiGLU.",
        "the faster of those that pass a trial",
    )


class TrainSettings(SettingsSection):
    """The length of the run, batch sizes, precision, and trade-offs between memory and speed."""

    steps: int = define_optional_setting(
        0, "The number of optimizer steps.", "one epoch", ge=1, le=10**9
    )
    tokens: Count = define_optional_setting(
        0, "The length of the run in tokens, such as 20B.", "none", ge=1, le=10**16
    )
    epochs: float = define_optional_setting(
        0.0, "The length of the run in epochs.", "none", gt=0, le=1e6
    )
    global_batch: int = define_optional_setting(
        0,
        "The global batch size: sequences in a step, over all ranks. Gradient accumulation "
        "follows from it.",
        "32, or all if there are fewer",
        ge=1,
        le=2**24,
    )
    batch_warmup: StringList = define_optional_setting(
        [],
        "Batch size warmup: smaller initial batch sizes, each as SEQUENCES:UNTIL_TOKENS.",
        "none",
    )
    micro_batch: int = define_optional_setting(
        0,
        "The micro-batch size: the maximum number of sequences that a rank runs at once.",
        "planned",
        ge=1,
    )
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = define_setting(
        "auto",
        "The compute precision (mixed precision). With auto, bf16 if the hardware supports it.",
    )
    compile: Literal["auto", "on", "off"] = define_setting(
        "auto",
        "Whether to use torch.compile. With auto, on if the run is long enough to amortize it.",
    )
    cuda_graphs: Literal["off", "on"] = define_optional_setting(
        "off",
        "Whether each micro-batch is replayed as one CUDA graph, for small dense models.",
        "off",
    )
    recompute: Literal["none", "selective", "full"] = define_optional_setting(
        "none", "Activation recomputation (gradient checkpointing), which saves memory.", "planned"
    )
    recompute_share: float = define_setting(
        1.0, "The fraction of the layers that recompute their activations.", gt=0, le=1
    )
    offload: Literal["none", "cpu", "disk"] = define_optional_setting(
        "none",
        "Where master weights and optimizer state are offloaded to.",
        "the fastest that fits",
    )
    offload_activations: Literal["none", "cpu", "disk"] = define_optional_setting(
        "none",
        "Where activations are offloaded to until the backward pass.",
        "disk for CPU ranks that offload to it",
    )
    offload_dir: NonEmptyString = define_optional_setting(
        "", "A local directory for the temporary files of offloading.", "in run.dir"
    )
    device: Literal["auto", "cpu", "cuda"] = define_setting(
        "auto", "The device type. With auto, GPUs if there are any."
    )
    stop_after: int = define_optional_setting(
        0, "The step after which the job saves a checkpoint and exits.", "none", ge=1
    )
    valid_every: int = define_optional_setting(
        0, "The number of steps between validations.", "the last step only", ge=1
    )
    timeout: float = define_optional_setting(
        1800.0,
        "The seconds without progress in a step after which a rank counts as hung.",
        "10 times the slowest step, from 300 to 1,800",
        gt=0,
        le=1e7,
    )

    @property
    def last_step(self) -> int:
        """The last step that this job runs."""
        return min(self.steps, self.stop_after or self.steps)


class OptimSettings(SettingsSection):
    """The optimizer and the learning rate schedule."""

    name: Literal["adamw", "muon", "sgd"] = define_setting("adamw", "The optimizer.")
    lr: float = define_optional_setting(
        0.0,
        "The peak learning rate.",
        "2e-4 for LoRA, 2e-5 for pretrained weights, else 0.6 / hidden size up to 2e-3",
        ge=0,
    )
    table_gain: float = define_setting(
        1.0, "The learning rate multiplier of the embedding and the output head.", ge=0
    )
    weight_decay: float = define_optional_setting(
        0.0, "The weight decay, which applies to matrices only.", "0.1, or 0 for sgd", ge=0
    )
    clip: float = define_setting(
        1.0, "Gradient clipping: the maximum gradient norm, or 0 to disable it.", ge=0
    )
    schedule: Literal["cosine", "wsd", "constant"] = define_setting(
        "cosine", "The learning rate schedule after warmup; wsd is warmup-stable-decay."
    )
    warmup_steps: int = define_optional_setting(
        0,
        "The number of steps of linear learning rate warmup.",
        "5% of the steps, up to 2000",
        ge=0,
    )
    warmup_tokens: Count = define_optional_setting(
        0, "The length of the warmup in tokens.", "none", ge=0, le=10**16
    )
    warmup_epochs: float = define_optional_setting(
        0.0, "The length of the warmup in epochs.", "none", ge=0, le=1e6
    )
    decay_steps: int = define_optional_setting(
        0,
        "The number of steps of learning rate decay.",
        "all after warmup for cosine, the last 20% for wsd",
        ge=0,
    )
    decay_tokens: Count = define_optional_setting(
        0, "The length of the decay in tokens.", "none", ge=0, le=10**16
    )
    decay_epochs: float = define_optional_setting(
        0.0, "The length of the decay in epochs.", "none", ge=0, le=1e6
    )
    min_lr: float = define_optional_setting(
        0.0, "The learning rate at the end of the decay.", "lr / 10 for cosine, else 0", ge=0
    )
    beta1: float = define_setting(
        0.9, "The decay rate of the first moment, in AdamW and Muon.", ge=0, lt=1
    )
    beta2: float = define_setting(
        0.95, "The decay rate of the second moment, in AdamW.", ge=0, lt=1
    )
    eps: float = define_setting(1e-8, "The epsilon of AdamW.", gt=0)
    momentum: float = define_setting(0.0, "The momentum of SGD.", ge=0, lt=1)
    moments: Literal["fp32", "bf16"] = define_setting(
        "fp32", "The data type of the optimizer's moments; bf16 uses stochastic rounding."
    )


class ParallelSettings(SettingsSection):
    """The parallel layout: how the model and the batch are partitioned over the ranks."""

    ranks: int = define_optional_setting(
        0,
        "The number of processes (the world size).",
        "one per GPU, else to suit the CPU cores",
        ge=1,
        le=2**20,
    )
    zero: int = define_optional_setting(
        0, "The ZeRO stage, from 0 (DDP) to 3 (fully sharded).", "planned", ge=0, le=3
    )
    shard: int = define_optional_setting(
        0,
        "The number of ranks in a shard group; fewer than all is hybrid sharding.",
        "planned",
        ge=1,
    )
    tp: int = define_optional_setting(
        1,
        "The tensor parallel degree. Sequence parallelism applies between the matrices.",
        "planned",
        ge=1,
        le=2**20,
    )
    tp_overlap: Literal["backward", "both"] = define_setting(
        "backward",
        "When tensor parallel communication overlaps computation; both needs NVLink.",
    )
    cp: int = define_optional_setting(
        1,
        "The context parallel degree: the ranks that split each sequence.",
        "planned",
        ge=1,
        le=2**20,
    )
    cp_method: Literal["ring", "ulysses"] = define_optional_setting(
        "ring", "The attention algorithm of context parallelism.", "planned"
    )
    pp: int = define_optional_setting(
        1,
        "The pipeline parallel degree: the ranks that split the layers.",
        "planned",
        ge=1,
        le=2**20,
    )
    schedule: Literal["gpipe", "1f1b", "interleaved", "zero-bubble", "dualpipe"] = (
        define_optional_setting("1f1b", "The pipeline schedule.", "planned")
    )
    virtual_stages: int = define_optional_setting(
        0, "The number of pipeline stages on each rank.", "planned", ge=1
    )
    ep: int = define_optional_setting(
        1,
        "The expert parallel degree: the ranks of a stage that split the experts.",
        "planned",
        ge=1,
        le=2**20,
    )
    sync: Literal["step", "diloco", "gossip", "server"] = define_setting(
        "step",
        "How replicas synchronize. All but step are local SGD methods for slow networks, and "
        "change the result.",
    )


class SyncSettings(SettingsSection):
    """Local SGD, which applies when `parallel.sync` is not `step`."""

    every: int = define_setting(
        32, "The number of local steps in a round, between synchronizations.", ge=1
    )
    replica_ranks: int = define_optional_setting(
        0, "The number of ranks in a replica.", "a host's; on one host, the minimum", ge=1
    )
    lr: float = define_setting(0.7, "The learning rate of the outer optimizer.", gt=0)
    momentum: float = define_setting(
        0.9, "The Nesterov momentum of the outer optimizer.", ge=0, lt=1
    )
    fragments: int = define_setting(
        4, "The number of model fragments that diloco synchronizes in turn.", ge=1, le=4096
    )
    delay: int = define_setting(
        2,
        "The number of steps that overlap the transfer of a fragment or of a push to the server.",
        ge=0,
    )
    deltas: Literal["fp32", "int8"] = define_setting(
        "fp32", "The data type of the weight deltas that diloco sends; int8 uses error feedback."
    )
    staleness: int = define_setting(
        2,
        "With server, the maximum number of rounds by which a replica may lead the slowest.",
        ge=0,
    )


class CheckpointSettings(SettingsSection):
    """When checkpoints are saved, where, and how many are retained."""

    every: int = define_optional_setting(
        0,
        "The number of steps between checkpoints, or 0 to disable them.",
        "by checkpoint.minutes",
        ge=0,
    )
    minutes: float = define_setting(
        15.0, "The minutes between checkpoints, if checkpoint.every is unset.", gt=0
    )
    keep: int = define_setting(3, "The number of latest checkpoints to retain.", ge=1)
    keep_every: int = define_optional_setting(
        0, "Steps that are multiples of this are saved and never deleted.", "none", ge=1
    )
    url: NonEmptyString = define_optional_setting(
        "", "The checkpoint location: a directory, or s3://BUCKET/PATH.", "in run.dir"
    )


class RecoverySettings(SettingsSection):
    """Fault tolerance: restarts, in-memory snapshots and integrity checks."""

    restarts: int = define_setting(
        5, "The maximum number of consecutive restarts without progress.", ge=0
    )
    snapshot_every: int = define_optional_setting(
        0,
        "The number of steps between snapshots in host memory, or 0 to disable them.",
        "chosen for 1.5% overhead",
        ge=0,
    )
    check_every: int = define_setting(
        400,
        "The number of steps between checks for silent data corruption, or 0 to disable them.",
        ge=0,
    )
    spikes: Literal["report", "skip"] = define_setting(
        "report",
        "The response to a loss spike. With skip, a persistent spike is rolled back and its "
        "samples are skipped.",
    )
    host_timeout: float = define_setting(
        20.0, "The seconds without a heartbeat after which a host counts as lost.", ge=2, le=1e5
    )


class Settings(SettingsSection):
    """All settings of a job, as an immutable and validated tree of sections.

    A setting is named by its key, `section.name`, such as `optim.lr`. The settings reference
    lists every key. A key that has no fixed default holds a placeholder, such as 0 or "", while
    it is unset; `given` tells which keys are set.

    Attributes:
        run: The run directory, the random seed, and the checkpoint to branch from.
        model: The model, its initial weights, and its frozen parameters.
        lora: Low-rank adaptation.
        moe: Load balancing and capacity in mixture-of-experts layers.
        data: The datasets, their tokenization and their mixture.
        train: The length of the run, batch sizes, precision, recomputation and offloading.
        optim: The optimizer and the learning rate schedule.
        parallel: The parallel layout.
        sync: Local SGD.
        checkpoint: When and where checkpoints are saved.
        recovery: Fault tolerance.
        cluster: The hardware to plan for, and the hosts of a multi-host job.
        log: Experiment trackers and profiling.

    Examples:
        >>> settings = Settings().replace({"model.source": "tiny", "optim.lr": 1e-3})
        >>> settings.optim.lr
        0.001
    """

    run: RunSettings = RunSettings()
    model: ModelSettings = ModelSettings()
    lora: LoraSettings = LoraSettings()
    moe: MoeSettings = MoeSettings()
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    optim: OptimSettings = OptimSettings()
    parallel: ParallelSettings = ParallelSettings()
    sync: SyncSettings = SyncSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    recovery: RecoverySettings = RecoverySettings()
    cluster: ClusterSettings = ClusterSettings()
    log: LogSettings = LogSettings()

    @model_validator(mode="wrap")
    @classmethod
    def _suggest_equivalent_key(
        cls, values: Any, validate: ModelWrapValidatorHandler[Self]
    ) -> Self:
        """Name our key in the error for another trainer's name, as `load_settings` does."""
        try:
            return validate(values)
        except ValidationError as error:
            for details in error.errors():
                if details["type"] != "extra_forbidden":
                    continue
                path = list(map(str, details["loc"]))
                if suggestion := suggest_equivalent(path[-1]):
                    raise ValueError(f"unknown setting {'.'.join(path)}{suggestion}") from None
            raise

    @classmethod
    def keys_and_fields(cls) -> Iterator[tuple[str, FieldInfo]]:
        """Iterate over every setting, in the order of the schema.

        Yields:
            A key, and the pydantic field that has its type, default and description.
        """
        for section_name, section_field in cls.model_fields.items():
            for name, field in type(section_field.default).model_fields.items():
                yield f"{section_name}.{field.alias or name}", field

    def given(self) -> dict[str, Any]:
        """Return the settings that were set explicitly, by the user or during resolution.

        Returns:
            The values by key.
        """
        return flatten_keys(self.model_dump(by_alias=True, exclude_unset=True))

    def in_force(self) -> dict[str, Any]:
        """Return the settings that are set or have a fixed default.

        Returns:
            The values by key, in the order of the schema.
        """
        given = self.given()
        return {
            key: given.get(key, field.default)
            for key, field in self.keys_and_fields()
            if key in given or get_unset_description(field) is None
        }

    def replace(self, values: Mapping[str, Any]) -> Self:
        """Set keys, whether or not they are set already.

        Args:
            values: The new values by key.

        Returns:
            A copy with the new values.

        Raises:
            pydantic.ValidationError: If a key is unknown or a value is invalid.
        """
        return self.model_validate(nest_keys({**self.given(), **values}))

    def without(self, *names: str) -> Self:
        """Unset keys.

        Args:
            *names: The keys to unset.

        Returns:
            A copy in which those keys are unset.
        """
        remaining = {key: value for key, value in self.given().items() if key not in names}
        return self.model_validate(nest_keys(remaining))

    def fill(self, values: Mapping[str, Any]) -> Self:
        """Set keys only where they are unset.

        Args:
            values: The default values by key.

        Returns:
            A copy with the default values applied.

        Raises:
            pydantic.ValidationError: If a key is unknown or an applied value is invalid.
        """
        return self.replace({**values, **self.given()})

    @property
    def saves(self) -> bool:
        """Whether checkpoints are saved. Only `checkpoint.every = 0` disables them."""
        return self.given().get("checkpoint.every") != 0


def flatten_keys(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `{section: {name: value}}` to `{"section.name": value}`. Dotted keys are kept."""
    values = {}
    for key, value in tree.items():
        # The value of a dotted key may be a mapping too.
        is_section = isinstance(value, Mapping) and "." not in key
        if is_section:
            values.update({f"{key}.{name}": item for name, item in value.items()})
        else:
            values[key] = value
    return values


def nest_keys(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Convert `{"section.name": value}` to `{section: {name: value}}`."""
    tree: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        section_name, _, name = key.partition(".")
        tree.setdefault(section_name, {})[name] = value
    return tree
