"""`hardy report`: a run's metrics, faults and timings as one HTML page."""

import argparse
import os
from collections.abc import Sequence
from importlib.util import find_spec

from hardy.cli.output import show
from hardy.errors import UsageError
from hardy.rundir.search import explaining_storage_errors, find_run
from hardy.rundir.storage import open_folder


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("hardy report", description="Write a report on a run as one HTML page.")
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("-o", "--output", default="report.html", help="a path or URL (default: %(default)s)")
    args = parser.parse_args(argv)
    if missing := [name for name in ("matplotlib", "jinja2") if find_spec(name) is None]:
        raise UsageError(f"The report needs {' and '.join(missing)}. Run: pip install {' '.join(missing)}")
    from hardy.reporting.html.page import render

    with explaining_storage_errors(args.run):
        page = render(find_run(args.run)).encode()
    output = args.output
    if output.endswith("/") or os.path.isdir(output):
        output = os.path.join(output, "report.html")
    with explaining_storage_errors(output):
        if os.path.exists(output) and not os.path.isfile(output):
            with open(output, "wb") as stream:  # A pipe or /dev/stdout must not be replaced by a file.
                stream.write(page)
            return 0
        target = open_folder(output)
        if not target.name.lower().endswith((".html", ".htm")) and target.size():
            raise UsageError(f"{target} exists, and is not an HTML page. Choose a name that ends in .html.")
        target.parent.write(target.name, page)
    show(f"Wrote {target}")
    return 0
