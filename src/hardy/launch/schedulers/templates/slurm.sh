# From here on, nothing depends on the job.
set +eu +o pipefail # The job must outlive its ranks to requeue itself.
job=$SLURM_JOB_ID
[[ -z $SLURM_ARRAY_TASK_ID ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
ask() { SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$job" --states=all --format="$1"; }

# The ranks save and exit 75 before the deadline, and note in this file where their run folder is.
HARDY_DEADLINE=$(ask %e)
export HARDY_DEADLINE HARDY_RUN_DIR_FILE=$PWD/.hardy/slurm-$job.run
mkdir -p .hardy && : >"$HARDY_RUN_DIR_FILE" || exit

# The launcher restarts crashed ranks, but gives up the allocation if one node is to blame twice.
SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1} srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
    --export=ALL --kill-on-bad-exit=0 --wait=0 \
    "${python[@]}" -m hardy run --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$ranks_per_node" \
    --rdzv-backend=c10d --rdzv-endpoint="$HOSTNAME:$((20000 + SLURM_JOB_ID % 10000))" \
    --rdzv-id="$job.${SLURM_RESTART_COUNT:-0}" --max-crashes-per-host=2 "${train[@]}" &
step=$!
trap 'kill -USR1 $step 2>/dev/null' TERM USR1 USR2
# Past the time limit, SLURM kills this script within seconds. So requeue first, and wait afterwards.
while kill -0 $step 2>/dev/null && [[ $(ask %r) != TimeLimit ]]; do wait $step; done
trap '' TERM USR1 USR2
trap wait EXIT
if kill -0 $step 2>/dev/null; then code=75; else wait $step; code=$?; fi

# This reads the run's status, exits 75 if the job should run again, and prints the nodes to avoid.
failing=$("${python[@]}" -m hardy.launch.requeue --max-idle="$max_idle_requeues" "$code")
code=$?
((code == 75)) || exit $code
# A job in any other state was cancelled, or SLURM has requeued it already.
[[ $(ask %T/%r) =~ ^RUNNING/|/TimeLimit$ ]] || exit 75
echo "hardy: requeueing job $job" >&2
scontrol requeue "$job" || exit
if [[ $failing && -z $(ask %n) ]]; then
    exclude=$(scontrol show hostnames "$failing,$(ask %x)")
    others=$(sinfo --noheader --Node --partition="$SLURM_JOB_PARTITION" --format=%N | grep -cvxF "$exclude")
    ((others < SLURM_JOB_NUM_NODES)) || scontrol update JobId="$job" ExcNodeList="${exclude//$'\n'/,}"
fi
exit 75
