"""What one try at an update has computed, and checking that it is finite."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from hardy.data.batch import MicroBatch, plain_index
from hardy.faults.failures import ErrorKind, Failure
from hardy.step.errors import StepError
from hardy.step.outputs import Output
from hardy.step.vote import StepReport
from hardy.tensors import tensors_in
from hardy.transfers import Number


@dataclass(slots=True)
class StepResult:
    report: StepReport = field(default_factory=StepReport)
    outputs: list[tuple[MicroBatch, Output]] = field(default_factory=list)
    norm: Number = 0.0
    norm_value: float = 0.0
    factor: float = 1.0
    """What the gradients must still be multiplied by."""
    logged: dict[str, float] = field(default_factory=dict)
    """By `on_before_update`."""
    reads_weights: bool = False
    """Whether to wait for each micro-batch's weight before its backward, even on a GPU."""
    is_overflow: bool = False
    """Whether the error only says that the loss scale of fp16 training is too high."""

    def numbers(self) -> list[Number]:
        """Everything that the host needs from the device, in the order in which `summarise` takes it."""
        numbers = [self.norm]
        for micro, output in self.outputs:
            numbers += [weight_of(micro, output), *output.values.values()]
        return numbers

    def summarise(self, numbers: list[float], rank: int, may_overflow: bool) -> None:
        """Fill in the report: the metrics, or an error if a loss or the gradient is not finite."""
        report, read = self.report, iter(numbers)
        self.norm_value, bad, has_empty_mean, has_bad_weight = next(read), [], False, False
        for micro, output in self.outputs:
            weight, values = next(read), dict(zip(output.values, read, strict=False))
            if not 0 <= weight < math.inf:
                bad.append(micro)
                has_bad_weight = True
            elif weight and not math.isfinite(values["train/loss"]):
                bad.append(micro)
            elif weight:
                report.weight += weight
                report.has_own_weight |= output.weight is not None
                for name, value in values.items():
                    total, counted = report.sums.get(name, (0.0, 0.0))
                    share = micro.size if name in output.per_sample else weight
                    report.sums[name] = [total + value * share, counted + share]
            elif micro.size:
                has_empty_mean |= not math.isfinite(values["train/loss"])
        if bad:
            summary = "The 'weight' is negative or not finite" if has_bad_weight else "The loss is not finite"
            report.error = nonfinite_error(ErrorKind.NONFINITE_LOSS, summary, rank, bad)
        elif has_empty_mean and not math.isfinite(self.norm_value):
            report.error = nonfinite_error(ErrorKind.EMPTY_MEAN, "A loss of weight 0 is not finite", rank, [])
        elif not math.isfinite(self.norm_value):
            suspects = [] if may_overflow else self.micro_batches  # An fp16 overflow is routine.
            report.error = nonfinite_error(
                ErrorKind.NONFINITE_GRADIENT, "The gradient is not finite", rank, suspects
            )

    @property
    def micro_batches(self) -> list[MicroBatch]:
        return [micro for micro, _ in self.outputs]


def weight_of(micro: MicroBatch, output: Output) -> Number:
    return float(micro.size) if output.weight is None or not micro.size else output.weight


def nonfinite_error(kind: ErrorKind, summary: str, rank: int, micro_batches: list[MicroBatch]) -> StepError:
    indices = [index for micro in micro_batches for index in _suspects(micro)]
    return StepError(Failure(kind, summary), rank, plain_index(indices))


def _suspects(micro: MicroBatch) -> list[Any]:
    return [micro.indices[row] for row in nonfinite_rows(micro)] or list(micro.indices)


def nonfinite_rows(micro: MicroBatch) -> list[int]:
    """The samples that hold a value that is not finite."""
    count, flagged = len(micro.indices), set()
    for tensor in tensors_in(micro.data):
        if tensor.is_floating_point() and tensor.layout is torch.strided and tensor.shape[:1] == (count,):
            flagged |= set((~tensor.isfinite()).reshape(count, -1).any(1).nonzero().flatten().tolist())
    return sorted(flagged)
