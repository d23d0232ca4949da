"""Other trainers' names for our settings: of `transformers`, TRL, PEFT, DeepSpeed and others."""

_ACCUMULATION_NOTE = "it counts sequences over all ranks, and gradient accumulation follows from it"

# For each of our keys: the other names, and a note on converting their values.
_OTHER_NAMES: dict[str, tuple[str, str]] = {
    "run.dir": ("output_dir out_dir save_dir run_name", ""),
    "run.seed": ("data_seed random_seed", ""),
    "run.from": (
        "resume resume_from_checkpoint",
        "it branches from a checkpoint, and the same command resumes a run without it",
    ),
    "model.source": ("model model_name model_name_or_path model_id model_path base_model", ""),
    "model.revision": ("model_revision", ""),
    "lora.rank": ("r lora_r lora_rank use_peft", ""),
    "lora.alpha": ("lora_alpha", ""),
    "lora.targets": ("target_modules lora_target_modules", ""),
    "moe.balance_weight": ("router_aux_loss_coef", ""),
    "data.train": ("data dataset datasets dataset_name data_path data_files train_file", ""),
    "data.valid": ("eval_dataset validation_file", ""),
    "data.valid_share": ("val_set_size validation_split_percentage", "it is a fraction"),
    "data.tokenizer": ("tokenizer_name tokenizer_path", ""),
    "data.chat_template": ("chat_template_path", ""),
    "data.field": ("dataset_text_field text_column", ""),
    "data.seq_len": (
        "max_seq_length max_seq_len max_length seq_length sequence_len block_size cutoff_len",
        "",
    ),
    "data.cache": ("cache_dir", ""),
    "train.steps": ("max_steps train_iters max_iters", ""),
    "train.epochs": ("num_train_epochs num_epochs max_epochs", ""),
    "train.global_batch": (
        "batch_size global_batch_size train_batch_size gradient_accumulation_steps",
        _ACCUMULATION_NOTE,
    ),
    "train.micro_batch": (
        "per_device_train_batch_size micro_batch_size train_micro_batch_size_per_gpu",
        "it only limits memory, and train.global_batch sets the sequences in a step",
    ),
    "train.precision": ("bf16 fp16 fp8 mixed_precision dtype torch_dtype", "such as bf16"),
    "train.compile": ("torch_compile", "it is auto, on or off"),
    "train.recompute": (
        "gradient_checkpointing activation_checkpointing recompute_granularity",
        "it is none, selective or full",
    ),
    "train.offload": ("offload_optimizer offload_param cpu_offload", "it is none, cpu or disk"),
    "train.offload_activations": ("activation_offloading", "it is none, cpu or disk"),
    "train.device": ("use_cpu", "it is auto, cpu or cuda"),
    "train.valid_every": ("eval_steps eval_interval eval_strategy", ""),
    "train.timeout": ("ddp_timeout", ""),
    "optim.name": ("optim optimizer", ""),
    "optim.lr": ("learning_rate", ""),
    "optim.clip": ("max_grad_norm gradient_clipping clip_grad grad_clip", ""),
    "optim.schedule": ("lr_scheduler_type lr_scheduler scheduler lr_decay_style", ""),
    "optim.warmup_steps": (
        "num_warmup_steps lr_warmup_iters warmup_ratio",
        "it counts steps, and optim.warmup_epochs takes a fraction of an epoch",
    ),
    "optim.beta1": ("adam_beta1", ""),
    "optim.beta2": ("adam_beta2", ""),
    "optim.eps": ("adam_epsilon adam_eps", ""),
    "parallel.ranks": ("nproc_per_node num_processes num_gpus world_size", "it counts all hosts"),
    "parallel.zero": ("deepspeed fsdp zero_stage zero_optimization", "it is the ZeRO stage"),
    "parallel.tp": ("tensor_model_parallel_size tensor_parallel_size tensor_parallel_degree", ""),
    "parallel.cp": ("context_parallel_size context_parallel_degree", ""),
    "parallel.pp": (
        "pipeline_model_parallel_size pipeline_parallel_size pipeline_parallel_degree",
        "",
    ),
    "parallel.ep": ("expert_model_parallel_size expert_parallel_degree", ""),
    "checkpoint.every": ("save_steps save_interval save_strategy", ""),
    "checkpoint.keep": ("save_total_limit", ""),
    "cluster.hosts": ("nnodes num_nodes num_machines", ""),
    "log.wandb": ("wandb_project report_to", "for TensorBoard, set log.tensorboard"),
}


def suggest_equivalent(name: str) -> str:
    """Return the end of a message that names our key for `name`, or "" if there is none."""
    for key, (other_names, note) in _OTHER_NAMES.items():
        if name in other_names.split():
            return f"; did you mean {key}" + (f" ({note})?" if note else "?")
    return ""
