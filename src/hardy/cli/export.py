"""`hardy export`: a checkpoint's weights as a file that a plain module loads, without hardy."""

import argparse
from collections.abc import Sequence

from hardy.checkpoint import manifest
from hardy.checkpoint.catalog import locate
from hardy.cli.output import show
from hardy.errors import DamagedCheckpoint, Failed, UsageError
from hardy.rundir.search import explaining_storage_errors
from hardy.rundir.storage import open_folder


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "hardy export", description="Write a checkpoint's weights as a file that a plain module loads."
    )
    parser.add_argument("run", metavar="RUN", help="a run folder, or one checkpoint")
    parser.add_argument("-o", "--output", required=True, help="a path or URL ending in .safetensors or .pt")
    parser.add_argument(
        "-c", "--checkpoint", type=_which, default="latest", help="latest (the default), best or a step"
    )
    parser.add_argument(
        "-a",
        "--attribute",
        default="model",
        help="the trainer's attribute, such as ema, or a part of one, such as model.encoder (default: model)",
    )
    args = parser.parse_args(argv)
    with explaining_storage_errors(args.output):
        target = open_folder(args.output)
        if not target.name.endswith((".safetensors", ".pt", ".pth")):
            raise UsageError(f"The output must end in .safetensors or .pt, and {target} does not.")
        if target.name.startswith("part-") and target.parent.size(manifest.NAME) is not None:
            raise UsageError(f"{target} would be part of a checkpoint. Choose another name.")
    with explaining_storage_errors(args.run):
        source = locate(args.run, args.checkpoint)[0]

    from hardy.checkpoint.export import export  # Late, so that a usage error need not wait for torch.

    try:
        step, count = export(source, args.attribute, target)
    except DamagedCheckpoint as error:
        raise Failed(
            f"{source} is damaged: {error}. 'hardy verify' lists the steps to choose from."
        ) from None
    except OSError as error:
        raise Failed(f"Could not export {source} to {target}: {error}") from None
    show(f"Wrote {target}: {count} entries of self.{args.attribute} at step {step}.")
    return 0


def _which(text: str) -> str | int:
    if text in ("latest", "best"):
        return text
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected latest, best or a step, not {text!r}")
    return int(text)
