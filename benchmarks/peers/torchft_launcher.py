"""Starts torchft's lighthouse, and a torchrun for each rank, so that only a rank that dies is restarted.

Run it under `unshare --net --uts`, as jobs.py does.
"""

import argparse
import os
import socket
import subprocess
import sys


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nproc-per-node", type=int, required=True)
    parser.add_argument("script", nargs=argparse.PARSER)
    args = parser.parse_args()
    if subprocess.check_output(["ip", "-oneline", "link", "show", "up"]):
        sys.exit("This needs a new network namespace. Run it under `unshare --net --uts`.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    socket.sethostname("localhost")  # torchft's servers give their address by the host's name.
    try:
        from torchft.coordination import LighthouseServer
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. Install torchft with `make .venv/has-torchft`.")

    lighthouse = LighthouseServer(bind="[::]:0", min_replicas=args.nproc_per_node, join_timeout_ms=100)
    variables = {"TORCHFT_LIGHTHOUSE": lighthouse.address(), "NUM_REPLICA_GROUPS": str(args.nproc_per_node)}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--max-restarts=1000"]
    replicas = [
        subprocess.Popen(
            [*torchrun, *args.script], env=os.environ | variables | {"REPLICA_GROUP_ID": str(rank)}
        )
        for rank in range(args.nproc_per_node)
    ]
    sys.exit(any([replica.wait() for replica in replicas]))  # noqa: C419


if __name__ == "__main__":
    main()
