"""Validation of combinations of settings, and detection of the keys that have no effect."""

from shardwright.errors import InputError
from shardwright.settings.schema import Settings, SyncSettings

# For each length in steps, the keys that give the same length in tokens and in epochs.
LENGTH_KEYS = {
    "train.steps": ("train.tokens", "train.epochs"),
    "optim.warmup_steps": ("optim.warmup_tokens", "optim.warmup_epochs"),
    "optim.decay_steps": ("optim.decay_tokens", "optim.decay_epochs"),
}
# For each value of parallel.sync, the settings of the sync section that it reads.
_SYNC_KEYS = {
    "step": (),
    "gossip": ("every", "replica_ranks"),
    "server": ("every", "replica_ranks", "lr", "momentum", "delay", "staleness"),
    "diloco": ("every", "replica_ranks", "lr", "momentum", "fragments", "delay", "deltas"),
}
# With local SGD, these events can occur only at the end of a round.
_ROUND_ALIGNED_KEYS = (
    "checkpoint.every",
    "checkpoint.keep_every",
    "train.valid_every",
    "train.stop_after",
)


def require_keys(settings: Settings, *keys: str) -> None:
    given = settings.given()
    for key in keys:
        if not given.get(key):
            raise InputError(f"{key} is required: pass --{key} or set it in a settings file")


def check_length_units(requested: Settings) -> None:
    """Raise InputError if a length is set in more than one unit."""
    given = requested.given()
    for steps_key, other_keys in LENGTH_KEYS.items():
        given_keys = [key for key in (steps_key, *other_keys) if key in given]
        if len(given_keys) > 1:
            raise InputError(f"{' and '.join(given_keys)} set the same length; give only one")


def check_training_settings(settings: Settings, has_validation_data: bool = False) -> None:
    """Raise InputError for settings that contradict each other. Defaults must be applied first."""
    train, optim, data = settings.train, settings.optim, settings.data
    settings.log.check_values()
    if optim.schedule != "constant" and optim.min_lr > optim.lr:
        raise InputError(f"optim.min_lr = {optim.min_lr} is above optim.lr = {optim.lr}")
    if optim.schedule == "wsd" and optim.decay_steps > max(train.steps - optim.warmup_steps, 0):
        raise InputError(
            f"optim.warmup_steps = {optim.warmup_steps} and optim.decay_steps = "
            f"{optim.decay_steps} add up to more than train.steps = {train.steps}"
        )
    if train.valid_every and not (has_validation_data or data.valid or data.valid_share):
        raise InputError("train.valid_every needs data.valid or data.valid_share")
    for key in ("train.stop_after", "checkpoint.keep_every", "checkpoint.url"):
        if key in settings.given() and not settings.saves:
            raise InputError(f"{key} needs a checkpoint, and checkpoint.every = 0 turns them off")
    if settings.parallel.sync != "step":
        _check_local_sgd(settings)


def _check_local_sgd(settings: Settings) -> None:
    sync = settings.sync
    given = settings.given()
    method = f"parallel.sync = {settings.parallel.sync}"
    if settings.log.profile:
        raise InputError(f"log.profile needs ranks that step together, unlike with {method}")
    for key in _ROUND_ALIGNED_KEYS:
        step_count = given.get(key, 0)
        if step_count % sync.every:
            raise InputError(
                f"{key} = {step_count} must be a multiple of sync.every = {sync.every} with "
                f"{method}, such as {(step_count // sync.every + 1) * sync.every}"
            )
    if settings.parallel.sync == "diloco" and sync.fragments * max(sync.delay, 1) > sync.every:
        raise InputError(
            f"sync.every = {sync.every} is too short for sync.fragments = {sync.fragments}, each "
            f"in transfer for sync.delay = {sync.delay} steps; lower either"
        )
    for key, unsupported_value in (("train.offload", "disk"), ("recovery.spikes", "skip")):
        if given.get(key) == unsupported_value:
            raise InputError(f"{key} = {unsupported_value} does not work with {method}")


def check_custom_training_settings(requested: Settings, has_data: bool) -> None:
    """Raise InputError for settings that do not apply to the module of `fit` or `start`."""
    for key in requested.given():
        if _is_language_model_key(key):
            raise InputError(f"{key} is for language models that model.source names")
    if not has_data:
        require_keys(requested, "train.steps", "train.global_batch")
        if requested.recovery.spikes == "skip" or requested.data.skip:
            raise InputError("samples can only be skipped in a dataset that the run has been given")


def _is_language_model_key(key: str) -> bool:
    return (
        (key.startswith("data.") and key != "data.skip")
        or key.endswith(("tokens", "batch_warmup"))
        or key in ("model.init", "model.dropout", "model.revision")
    )


def check_host_count(settings: Settings, host_count: int) -> None:
    if settings.cluster.min_hosts > host_count:
        raise InputError(f"cluster.min_hosts is above cluster.hosts = {host_count}")


def describe_ineffective_keys(requested: Settings, settings: Settings) -> dict[str, str]:
    """Return a message for each key that `requested` changes and that is unused in `settings`."""
    given = requested.given()
    fixed_defaults = Settings().in_force()
    return {
        key: f"{key} has no effect with {cause}."
        for key, cause in find_unused_keys(settings).items()
        if given.get(key) not in (None, fixed_defaults.get(key))
    }


def find_unused_keys(settings: Settings) -> dict[str, str]:
    """Return the keys that have no effect, each with the setting that is the cause."""
    optim = settings.optim
    given = settings.given()
    causes: dict[str, str] = {}

    def mark_unused(cause: str, *keys: str) -> None:
        causes.update(dict.fromkeys(keys, cause))

    if optim.name == "sgd":
        mark_unused("optim.name = sgd", "optim.beta1", "optim.beta2", "optim.eps")
        if not optim.momentum:
            mark_unused("optim.name = sgd", "optim.moments")
    else:
        mark_unused(f"optim.name = {optim.name}", "optim.momentum")
    if optim.schedule == "constant":
        decay_keys = ("optim.decay_steps", *LENGTH_KEYS["optim.decay_steps"], "optim.min_lr")
        mark_unused("optim.schedule = constant", *decay_keys)
    for name in SyncSettings.model_fields:
        if name not in _SYNC_KEYS[settings.parallel.sync]:
            mark_unused(f"parallel.sync = {settings.parallel.sync}", f"sync.{name}")
    if not settings.cluster.address:
        mark_unused("no cluster.address", "cluster.min_hosts", "recovery.host_timeout")
    if not settings.lora.rank:
        mark_unused("no lora.rank", "lora.alpha", "lora.targets")
    if "disk" not in (settings.train.offload, settings.train.offload_activations):
        mark_unused("no offload to disk", "train.offload_dir")
    if given.get("train.recompute") == "none":
        mark_unused("train.recompute = none", "train.recompute_share")
    if "checkpoint.every" in given:
        mark_unused(f"checkpoint.every = {settings.checkpoint.every}", "checkpoint.minutes")
    if given.get("parallel.tp") == 1:
        mark_unused("parallel.tp = 1", "parallel.tp_overlap")
    if given.get("parallel.cp") == 1:
        mark_unused("parallel.cp = 1", "parallel.cp_method")
    if given.get("parallel.pp") == 1:
        mark_unused("parallel.pp = 1", "parallel.schedule", "parallel.virtual_stages")
    balance = given.get("moe.balance")
    for key, required_balance in (("moe.balance_weight", "loss"), ("moe.bias_rate", "bias")):
        if balance != required_balance:
            mark_unused(f"moe.balance = {balance}" if balance else "no experts", key)
    return causes
