"""hardy's own settings: everything under `trainer:`. Durations are held in seconds."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

Duration = Annotated[float, "duration"]
Positive = Annotated[int, "positive"]
PrecisionName = Literal["32-true", "64-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true"]


@dataclass(frozen=True)
class ValidationSettings:
    every_steps: Positive | None = None
    """Validate after every so many steps, instead of after each epoch."""
    every_epochs: Positive | None = None
    """Validate after every so many epochs."""
    max_batches: Positive | None = None
    """Use only the first batches of each validation loader."""


@dataclass(frozen=True)
class CheckpointSettings:
    every_steps: Positive | None = None
    """Save after every so many steps. This turns `every: auto` off."""
    every: Duration | Literal["auto"] = "auto"
    """Time between saves. `auto` weighs the cost of a save against the failures seen."""
    keep: Positive = 3
    """How many of the newest checkpoints stay, besides the best one and the milestones."""
    milestone_steps: Positive | None = None
    """Save after every so many steps, and keep those checkpoints for good."""
    monitor: str | None = None
    """The validation metric that picks the best checkpoint, such as `val/acc`."""
    mode: Literal["min", "max"] = "min"
    """Whether a lower or a higher value of that metric is better."""
    exclude: tuple[str, ...] = ()
    """Frozen state to leave out: an attribute such as `teacher`, or a part such as `model.backbone`."""


@dataclass(frozen=True)
class EarlyStoppingSettings:
    patience: Positive | None = None
    """Finish after so many validations in a row without a better metric."""
    monitor: str | None = None
    """That metric. The default is `checkpoint.monitor`."""
    mode: Literal["min", "max"] | None = None
    """The default is `checkpoint.mode` for that monitor, and otherwise `min`."""
    min_delta: float = 0.0
    """The least change that counts as better for `patience`."""


@dataclass(frozen=True)
class FaultSettings:
    retries: int = 2
    """How often a failing sample or step is retried before it is dropped or skipped."""
    sample_timeout: Duration = 120.0
    """A sample that takes longer has hung."""
    step_timeout: Duration = 300.0
    """A forward pass, backward pass or update that takes longer has hung."""
    stall_timeout: Duration = 3600.0
    """The same for slow work: start-up, compilation, a hook, a validation batch, a save."""
    outage_timeout: Duration = 600.0
    """How long to wait for data or checkpoint storage to come back."""
    max_skipped_fraction: float = 0.01
    """Stop when more than this share of recent samples or steps is skipped."""
    split_on_oom: bool = False
    """Run a batch that is out of memory in smaller pieces instead of skipping it."""
    replace_dropped: bool | Literal["auto"] = "auto"
    """Keep shapes equal on all ranks, for steps with collectives. `auto`: on with SyncBatchNorm."""
    spike_factor: float | None = None
    """Roll back when the loss stays this many times above its recent level."""


@dataclass(frozen=True)
class Settings:
    run_dir: str = ""
    """A path or fsspec URL. The default is `runs/<script name>`."""
    allow_changes: tuple[str, ...] = ()
    """Config keys that may differ on resume. A key covers everything under it."""
    seed: int = 0
    """All randomness is derived from this."""
    max_epochs: Positive | None = None
    """Finish after so many epochs."""
    max_steps: Positive | None = None
    """Finish after so many steps. With both limits, the first one reached counts."""
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` uses CUDA where there is a GPU."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """`fsdp` shards the weights, the gradients and the optimizer's state over the ranks."""
    shard_size: Positive | None = None
    """With `fsdp`, how many ranks share one copy of the model. The default is all."""
    precision: PrecisionName = "32-true"
    """Lightning's names."""
    accumulate_grad_batches: Positive = 1
    """Micro-batches for each rank in a step, when the run first starts."""
    global_batch_size: Positive | None = None
    """Samples in a step over all ranks. hardy derives the accumulation."""
    gradient_clip_val: float | None = None
    """Clip the norm of the gradients to this."""
    compile: bool = False
    """Compile the model with `torch.compile`."""
    find_unused_parameters: bool = False
    """Look for unused parameters before backward, so that they do not delay the reduction."""
    sharded_by_rank: bool | Literal["auto"] = "auto"
    """Whether each rank's loader already holds only its own share. `auto` compares the ranks."""
    time_limit: Duration | None = None
    """Save and exit 75 before this much wall time has passed."""
    init_from: str | None = None
    """Weights only, used when the run has no checkpoint."""
    resume_from: str | None = None
    """The whole state from another run's checkpoint, applied once."""
    validation: ValidationSettings = field(default_factory=ValidationSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    early_stopping: EarlyStoppingSettings = field(default_factory=EarlyStoppingSettings)
    faults: FaultSettings = field(default_factory=FaultSettings)

    @property
    def stopping_metric(self) -> tuple[str | None, str]:
        """The name and the mode of the metric that early stopping watches."""
        own, best = self.early_stopping, self.checkpoint
        is_same = own.monitor in (None, best.monitor)
        return own.monitor or best.monitor, own.mode or (best.mode if is_same else "min")
