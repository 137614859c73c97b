"""What to say about a key under `trainer:` that is no setting. It often comes from Lightning or transformers."""

from collections.abc import Iterable, Sequence

from hardy.config.typos import is_typo

VAGUE_NAMES = ("every", "every_epochs", "every_steps", "max_batches", "mode")
"""Outside their sections, these may mean something else."""
OTHER_PARALLELISM = (
    "Tensor and pipeline parallelism are not supported. To shard a model, set trainer.strategy=fsdp."
)

# Only names with the same meaning belong here.
_EQUIVALENTS = {
    "epochs": "max_epochs",
    "num_epochs": "max_epochs",
    "steps": "max_steps",
    "retry": "faults.retries",
    # Lightning
    "default_root_dir": "run_dir",
    "every_n_train_steps": "checkpoint.every_steps",
    "train_time_interval": "checkpoint.every",
    "check_val_every_n_epoch": "validation.every_epochs",
    # transformers
    "output_dir": "run_dir",
    "num_train_epochs": "max_epochs",
    "gradient_accumulation_steps": "accumulate_grad_batches",
    "max_grad_norm": "gradient_clip_val",
    "torch_compile": "compile",
    "ddp_find_unused_parameters": "find_unused_parameters",
    "eval_steps": "validation.every_steps",
    "save_steps": "checkpoint.every_steps",
    "save_total_limit": "checkpoint.keep",
    "metric_for_best_model": "checkpoint.monitor",
}
_ADVICE = {
    "devices gpus num_nodes": "The launcher decides that, as in: hardy run --nproc-per-node 4 train.py",
    "tensor_parallel_size tp_size pipeline_parallel_size pp_size": OTHER_PARALLELISM,
    "fsdp fsdp_config": "Set trainer.strategy=fsdp.",
    "max_time": "Did you mean trainer.time_limit? It interrupts each launch, and does not finish the run.",
    "min_epochs min_steps": "A run has no minimum length. Only early stopping ends it before its limit.",
    "limit_train_batches overfit_batches": "To train on less data, give the training DataLoader a Subset.",
    "limit_val_batches": "trainer.validation.max_batches takes a number of batches over all ranks, not a fraction.",
    "val_check_interval eval_strategy evaluation_strategy": (
        "Validation runs after each epoch, or every trainer.validation.every_steps optimizer steps."
    ),
    "resume ckpt_path resume_from_checkpoint": (
        "A run resumes from its own trainer.run_dir by itself. To go on from another run, set "
        "trainer.resume_from; for weights alone, trainer.init_from."
    ),
    "dirpath filename": "Checkpoints go to trainer.run_dir, under names that hardy chooses.",
    "save_top_k save_last": (
        "hardy keeps the one best checkpoint by trainer.checkpoint.monitor, and the newest trainer.checkpoint.keep."
    ),
    "every_n_epochs save_on_train_epoch_end save_strategy enable_checkpointing": (
        "hardy always saves, by time (trainer.checkpoint.every) or by steps (trainer.checkpoint.every_steps)."
    ),
    "save_weights_only save_only_model": "A checkpoint holds all state. 'hardy export' writes the weights alone.",
    "mode greater_is_better": "For the monitored metric, set trainer.checkpoint.mode to min or max.",
    "load_best_model_at_end": 'Call validate("best") after fit(), which loads the best checkpoint.',
    "gradient_clip_algorithm": "trainer.gradient_clip_val clips the norm. Clip values in on_before_update().",
    "bf16 fp16": "Set trainer.precision to bf16-mixed or 16-mixed.",
    "use_cpu no_cuda": "Set trainer.accelerator to cpu.",
    "logger report_to": "Return loggers from configure_loggers().",
    "callbacks": "Return them from configure_callbacks(), or pass Lightning's to LightningTrainer(callbacks=...).",
    "sync_batchnorm": "Call torch.nn.SyncBatchNorm.convert_sync_batchnorm in configure_model().",
    "gradient_checkpointing activation_checkpointing": "Turn it on in configure_model().",
    "deterministic full_determinism": "Call torch.use_deterministic_algorithms(True) in your script.",
    "batch_size per_device_train_batch_size per_device_eval_batch_size": "Set the DataLoader's batch_size.",
    "learning_rate weight_decay warmup_steps lr_scheduler_type optim": (
        "Your own keys go outside 'trainer:'. Use this one in configure_optimizers()."
    ),
}


def hint(key: str, siblings: Sequence[str], settings: Iterable[str]) -> str:
    """`siblings` are the names in the key's section, and `settings` all dotted names below `trainer.`."""
    section, _, name = key.rpartition(".")
    name = name.lower().replace("-", "_")
    spellings = _spellings(section, siblings, settings)
    if name not in spellings:
        if advice := next((text for names, text in _ADVICE.items() if name in names.split()), None):
            return advice
        own = (known for known in spellings if known not in _EQUIVALENTS)  # `val_steps` is not `eval_steps`.
        name = next((known for known in own if is_typo(name, known)), name)
    if name in spellings:
        return f"Did you mean {spellings[name]}?"
    return f"Your own keys go outside 'trainer:'. The settings here are {', '.join(siblings)}."


def _spellings(section: str, siblings: Sequence[str], settings: Iterable[str]) -> dict[str, str]:
    """The names that stand for a setting in this section. `validation.max_steps` is not `max_steps`."""
    found = {name: f"{section}.{name}" for name in siblings}
    others = [(name.replace(".", "_"), name) for name in settings]
    others += [(name.rpartition(".")[2], name) for _, name in others]
    prefix = section.removeprefix("trainer.") + "_"
    for name, setting in [*others, *_EQUIVALENTS.items()]:
        if name.startswith(prefix) or (
            f"trainer.{setting}".startswith(f"{section}.") and name not in VAGUE_NAMES
        ):
            found.setdefault(name.removeprefix(prefix), f"trainer.{setting}")
    return found
