#!/bin/bash
# Start a hardy script with torchrun, and exit with hardy's own code, which torchrun turns into 1.
#   One node:      NPROC_PER_NODE=2 examples/torchrun.sh examples/digits.py [arguments]
#   On each node:  NNODES=2 RDZV_ENDPOINT=node1:29400 examples/torchrun.sh examples/digits.py [arguments]
# All nodes start it in the same shared folder.

if [[ ${NNODES:-1} == 1 ]]; then
    name=$HOSTNAME-$$
    meeting=(--standalone)
else
    name=${RDZV_ENDPOINT:?must be HOST:PORT of one node, the same on all}
    meeting=(--nnodes="$NNODES" --rdzv-backend=c10d --rdzv-endpoint="$name" --rdzv-id="${RDZV_ID:-hardy}")
fi
# Otherwise restarts share one store, where a rank can read the address of its dead peer.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# The ranks note in this file where their run folder is.
export HARDY_RUN_DIR_FILE=${HARDY_RUN_DIR_FILE:-$PWD/.hardy/torchrun-$name.run}
mkdir -p "$(dirname "$HARDY_RUN_DIR_FILE")" && : >"$HARDY_RUN_DIR_FILE" || exit
began=$(date +%s.%N)

# These stand for flags, which an older torchrun would refuse. That one gives the ranks 30 s to save.
export PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2 PET_SHUTDOWN_TIMEOUT=1800
# A signal that torchrun does not handle would kill it and leave its ranks running.
trap '' USR1 USR2
torchrun "${meeting[@]}" --nproc-per-node="${NPROC_PER_NODE:-1}" --max-restarts="${MAX_RESTARTS:-3}" "$@" &
launcher=$!
trap 'kill -TERM $launcher' TERM USR1 USR2
trap : INT # Ctrl-C reaches torchrun by itself.
while kill -0 $launcher 2>/dev/null; do wait $launcher; done
wait $launcher && exit 0

[[ -s $HARDY_RUN_DIR_FILE ]] || exit 1
hardy status "$(<"$HARDY_RUN_DIR_FILE")" --json | python3 -c '
import json, sys
status = json.load(sys.stdin)
codes = {"running": 75, "interrupted": 75, "stopped": 130}
sys.exit(codes.get(status["state"], 1) if status["time"] >= float(sys.argv[1]) else 1)
' "$began"
