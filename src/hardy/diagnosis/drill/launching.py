"""Starting a drill's ranks as the real job will be started."""

import signal
import subprocess
from collections.abc import Sequence

from hardy.diagnosis.drill.plan import Plan
from hardy.errors import Stopped
from hardy.launch.flags import Flags
from hardy.launch.forkserver.imports import Imports
from hardy.system import hardy_command


def launch(plan: Plan, flags: Flags, options: Sequence[str]) -> int:
    """Start `hardy run` with these options. Its output is added to the plan's `log`."""
    preload = ",".join(Imports.of(flags.program).early)  # It would look only at the module that it starts.
    command = hardy_command("run", "--standalone", f"--preload={preload}", *options)
    command += ["-m", "hardy.diagnosis.drill.rank", str(plan.folder)]
    stops: list[int] = []
    with (
        open(plan.folder / "log", "ab") as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as launcher,
    ):

        def stop(number: int, _: object) -> None:
            stops.append(number)
            launcher.send_signal(signal.SIGQUIT)  # Nothing is worth saving.

        before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            code = launcher.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
    if stops:
        raise Stopped(f"The drill was stopped by {signal.Signals(stops[0]).name}.")
    return code
