"""The drill from start to result. It imports no torch."""

import shutil
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from hardy.diagnosis.drill.comparison import Difference, Reference, describe_values
from hardy.diagnosis.drill.plan import FEWEST_STEPS, Fault, FaultKind, Plan, plan_faults
from hardy.diagnosis.sandbox import Sandbox
from hardy.errors import Failed, Interrupted, UsageError
from hardy.launch.flags import Program
from hardy.rundir.events import EventKind, StartEvent, read_events
from hardy.rundir.journal import Row
from hardy.rundir.storage import Folder
from hardy.text import abbreviate

_LOG_LINES = 40
_KEEP_STATE = "Keep such values in self.state, or in an attribute with state_dict and load_state_dict."


class _NeedsWholeEpochs(Exception):
    """The script fails in a way that ending its epochs early may explain."""


@dataclass(frozen=True)
class Drill:
    program: Program
    ranks: int
    steps: int
    scratch: Path
    keeps_runs: bool
    launch: Callable[[Plan], int]
    show: Callable[[str], None]
    cuts_epochs: bool = True

    def run(self) -> bool:
        """Whether the results are identical."""
        try:
            return self._run()
        except _NeedsWholeEpochs as reason:
            self.show(f"WARNING: {reason}\nStarting over, with whole epochs.")
            return replace(self, scratch=self.scratch / "whole-epochs", cuts_epochs=False)._run()

    def _run(self) -> bool:
        self.show(
            f"Running {self.program.target} undisturbed, for up to {self.steps} steps on {self.ranks} rank(s)."
        )
        undisturbed = self._undisturbed("undisturbed")
        first, last = undisturbed[0]["step"], undisturbed[-1]["step"]
        if last - first < FEWEST_STEPS:
            raise UsageError(
                f"The script trains for {last - first} step(s), and a drill needs {FEWEST_STEPS}. "
                "Raise its max_steps or max_epochs."
            )
        self.show("Running it again, with faults.")
        plan = self._plan("faults", plan_faults(first, last, self.ranks))
        codes = [self.launch(plan)]
        if codes[0] == Interrupted.exit_code:
            codes.append(self.launch(plan))
        faulty, reference = plan.trace(), Reference(undisturbed)
        unproven = self._show_faults(plan, faulty, codes)
        if difference := reference.first_difference(faulty):
            if difference.row["faults"] and reference.may_be_due_to_cut(difference, faulty):
                raise _NeedsWholeEpochs(
                    "the batches differ after a restart, once the drill has ended an epoch early. That is harmless "
                    "if the data is endless, or resets itself at its end. If it keeps other state "
                    "from one epoch to the next, a real run will differ too: derive that from set_epoch."
                )
            self._explain(difference, reference, faulty, plan)
            return False
        if codes[-1]:
            raise Failed(
                f"DOES NOT RESUME: the run with faults ended with exit code {codes[-1]}.{_log(plan)}"
            )
        folders = sorted(
            {Sandbox(plan.folder).original(row["run_dir"]) for row in faulty if "run_dir" in row}
        )
        if len(folders) > 1:
            self.show(
                f"\nDOES NOT RESUME: trainer.run_dir changes from start to start ({abbreviate(folders, 2)}), so a "
                "restart begins again at step 0. Leave the time and random names out of it."
            )
            return False
        if unproven or sum(row["moment"] == "end" for row in faulty) < self.ranks:
            raise Failed(f"The drill proves nothing: not every fault took effect as planned.{_log(plan)}")
        self._report_identical(undisturbed, faulty, reference.lost_attributes(faulty, None))
        return True

    def _plan(self, name: str, faults: tuple[Fault, ...] = ()) -> Plan:
        program = self.program
        plan = Plan(
            self.scratch / name,
            program.target,
            program.args,
            program.is_module,
            self.steps,
            faults,
            self.cuts_epochs,
        )
        plan.write()
        return plan

    def _undisturbed(self, name: str) -> list[Row]:
        code = self.launch(plan := self._plan(name))
        trace = plan.trace()
        if code or not trace or trace[-1]["moment"] != "end":
            if any(row["moment"] == "cut" for row in trace):
                raise _NeedsWholeEpochs(
                    "the script fails once the drill has ended an epoch early. Unless it relies on whole "
                    f"epochs, a real run will fail too.{_log(plan)}"
                )
            kind = UsageError if code == UsageError.exit_code else Failed
            raise kind(f"The script does not finish even without faults (exit code {code}).{_log(plan)}")
        if not self.keeps_runs:  # Checkpoints may be large.
            shutil.rmtree(plan.folder, ignore_errors=True)
        return trace

    def _show_faults(self, plan: Plan, trace: list[Row], codes: list[int]) -> list[Fault]:
        """Show how each fault went, and return those of which the run shows no sign."""
        injected = {row["faults"]: row for row in trace if row["moment"] == "fault"}
        starts = [row for row in trace if row["moment"] == "start"]
        events = [
            event for folder in {row["run_dir"] for row in starts} for event in read_events(Folder(folder))
        ]
        events.sort(key=lambda event: event.time)
        resumed = {
            number: [e.step for e in events if isinstance(e, StartEvent) and e.time > row["time"]]
            for number, row in injected.items()
        }
        signs = {
            FaultKind.PREEMPT: codes[0] == Interrupted.exit_code,
            FaultKind.DAMAGE: any(event.kind is EventKind.CHECKPOINT_DAMAGED for event in events),
        }
        unproven = []
        for number, fault in enumerate(plan.faults):
            if number not in injected:
                outcome = "never happened"
            elif not resumed[number] or not signs.get(fault.kind, True):
                outcome = f"at step {injected[number]['step']}, " + (
                    "unnoticed" if resumed[number] else "not resumed"
                )
            else:
                self.show(
                    f"  {fault.describe()}: at step {injected[number]['step']}, resumed from {resumed[number][0]}"
                )
                continue
            self.show(f"  {fault.describe()}: {outcome}")
            unproven.append(fault)
        return unproven

    def _explain(self, difference: Difference, reference: Reference, faulty: list[Row], plan: Plan) -> None:
        """Say why the runs differ. If that begins after a fault, only a third run can tell it from chance."""
        without_faults: Difference | None = difference
        if difference.row["faults"]:
            self.show(
                "The results differ. Running it undisturbed once more, to see whether the faults are why."
            )
            without_faults = reference.first_difference(self._undisturbed("undisturbed-again"))
        generators = sorted({name for row in faulty for name in row.get("generators", ())})
        if without_faults is not None:
            lines = [
                "NOT REPEATABLE: two runs differ even without faults.",
                without_faults.describe(self.ranks > 1),
            ]
            advice = (
                "Look for an unseeded generator, a reading of the clock, an unsorted list of files, or kernels "
                "that need torch.use_deterministic_algorithms(True)."
            )
            lines.append(
                _about_data(without_faults, generators) if without_faults.row["moment"] == "batch" else advice
            )
        else:
            fault = plan.faults[difference.row["faults"] - 1]
            lines = ["DOES NOT RESUME: the script is repeatable, but a restart changes its results."]
            lines += [difference.describe(self.ranks > 1), f"The fault before it: {fault.describe()}."]
            lost = reference.lost_attributes(faulty, difference.row)
            if difference.row["moment"] == "batch":
                lines.append(_about_data(difference, generators))
            elif not lost:
                lines.append(
                    "No attribute explains it. Look for state in a global or a closure, a state_dict that "
                    "leaves something out, or an on_fit_start that changes the state at every start."
                )
            if lost:
                lines.append(
                    f"Not saved, and different after the restart: {describe_values(lost)}. {_KEEP_STATE}"
                )
        self.show("\n" + "\n  ".join(lines))

    def _report_identical(
        self, undisturbed: list[Row], faulty: list[Row], lost: dict[str, tuple[str, str]]
    ) -> None:
        self.show(
            f"\nIDENTICAL: every batch and all saved state, bit for bit, up to step {undisturbed[-1]['step']}."
        )
        if lost:
            self.show(
                f"  WARNING: not saved, and wrong after a restart: {describe_values(lost)}. That changed "
                f"nothing in these steps, but may later. {_KEEP_STATE}"
            )
        if len({row["epoch"] for row in faulty if row["moment"] == "start"}) == 1:
            self.show(
                "  No restart resumed after an epoch's end, so state that changes there was not tested."
            )


def _about_data(difference: Difference, generators: list[str]) -> str:
    if "samples" in difference.values:
        return (
            "Different samples were chosen. A sampler's order must follow from the seed and set_epoch alone."
        )
    which = (
        f"own generator: {abbreviate(generators, 3)}" if generators else "own generator, a counter or a cache"
    )
    return (
        f"The same samples came out differently. Suspect the dataset's {which}. Draw from the global generators "
        "of torch, numpy or random, which hardy seeds for each sample."
    )


def _log(plan: Plan) -> str:
    lines = (plan.folder / "log").read_text(errors="replace").splitlines()[-_LOG_LINES:]
    return " Its last output:\n" + textwrap.indent("\n".join(lines), "    ")
