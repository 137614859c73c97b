# From here on, nothing depends on the job.
set +eu +o pipefail # The job must outlive its ranks to requeue itself.
trap 'signalled=1; kill -USR1 $step 2>/dev/null' TERM USR1 USR2
job=$SLURM_JOB_ID signalled="" step="" next=""
[[ -z $SLURM_ARRAY_TASK_ID ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
say() { echo "hardy: $*" >&2; }

# Any call to SLURM may fail, hang or print nothing.
retry() {
    local pause
    for pause in 0 0 0 0 1 1 1 2 4 8 15 30; do sleep $pause && "$@" && return; done
    ! say "SLURM keeps failing: $*"
}
# shellcheck disable=SC2317
answer() { text=$(timeout $((10 + 3 * pause)) "$@") && [[ $text ]] && echo "$text"; }
ask() { SLURM_TIME_FORMAT=%s retry answer squeue --noheader --jobs="$job" --states=all "$@"; }
is_job_in() { retry answer squeue --user=$UID --states=all --array -o '%i %T' | grep -qE "^$1(_[0-9]+)? $2"; }
# A job that SLURM is ending reads COMPLETING. Only its reason or a time of preemption tells that from scancel.
read_state() {
    trap '' TERM
    case $(ask -O RestartCnt:/,State:/,Reason:/,PreemptTime:) in
    "") echo unknown ;;
    "$restarts"/*/TimeLimit/* | "$restarts"/*/NodeDown/* | "$restarts"/COMPLETING/*[0-9]) echo ending ;;
    "$restarts"/COMPLETING/* | "$restarts"/CANCELLED/*) echo cancelled ;;
    "$restarts"/*) echo running ;;
    *) echo requeued ;;
    esac
}

# The ranks note in this file where their run folder is.
export HARDY_RUN_DIR_FILE=$PWD/.hardy/slurm-${HARDY_FIRST_JOB:-$job}.run
# Where a job cannot be requeued, it submits the next. That one runs only if this file names it,
# and the last was not cancelled: it may have been killed before it could find that out.
next_file=$HARDY_RUN_DIR_FILE.next
if [[ $HARDY_LAST_JOB ]] && { ! grep -qsx "$SLURM_JOB_ID" "$next_file" || is_job_in "$HARDY_LAST_JOB" CANCELLED; }; then
    say "job $job is not needed, or follows a cancelled one" && exit 0
fi
submit_next() {
    same=$(ask -o '--nodes=%D --partition=%P --account=%a --time=%l --exclude=%x') || return
    read -ra same <<<"${same/--account=(null)/}"
    log=$(readlink /proc/$$/fd/1)
    next=$(HARDY_FIRST_JOB=${HARDY_FIRST_JOB:-$job} HARDY_LAST_JOB=$job retry answer sbatch --parsable \
        "${options[@]}" "${same[@]}" ${SLURM_ARRAY_TASK_ID:+--array=$SLURM_ARRAY_TASK_ID} \
        --dependency="afterany:$job" --export=ALL --output="${log//%/%%}" "$0" "$@") || return
    next=${next##*$'\n'} && next=${next%;*} && echo "$next" >"$next_file" &&
        say "job $job cannot be requeued, so job $next is queued to follow it"
}
end() {
    [[ -z $next ]] || { rm -f "$next_file" && retry timeout 10 scancel "$next"; }
    exit "$1"
}
end_if_cancelled() {
    state=$(read_state)
    [[ $state != cancelled ]] || { say "job $job was cancelled, so it ends here" && end 75; }
}
started=$HARDY_RUN_DIR_FILE.started
mkdir -p .hardy && : >"$HARDY_RUN_DIR_FILE" && : >"$started" || exit
IFS=/ read -r can_requeue restarts HARDY_DEADLINE <<<"$(ask -O Requeue:/,RestartCnt:/,EndTime:)"
: "${restarts:=${SLURM_RESTART_COUNT:-0}}"
[[ $can_requeue != 0 ]] || submit_next "$@" # Now, since a job whose node fails gets no last word.

# The ranks save and exit 75 before the deadline. The launcher restarts those that crash, but gives up the
# allocation if one node is to blame twice.
export HARDY_DEADLINE ${SLURM_CPUS_PER_TASK:+SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK}
# shellcheck disable=SC2317
run_ranks() {
    [[ -z $signalled ]] || return 0
    # shellcheck disable=SC2016 # The file tells a failure of srun from one of the script.
    srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --export=ALL --kill-on-bad-exit=0 --wait=0 \
        bash -c 'echo >>"$0"; exec "$@"' "$started" \
        "${python[@]}" -m hardy run --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$ranks_per_node" \
        --rdzv-backend=c10d --rdzv-endpoint="$HOSTNAME:$((20000 + SLURM_JOB_ID % 10000))" \
        --rdzv-id="$job.$restarts" --max-crashes-per-host=2 "${train[@]}" &
    step=$!
    # Once a job is ending, SLURM kills this script within seconds. So requeue first, and wait afterwards.
    while wait "$step"; kill -0 "$step" 2>/dev/null; do
        case $(read_state) in ending | cancelled) return 0 ;; esac
    done
    [[ -s $started ]] && { wait "$step"; code=$?; }
}
code=75
retry run_ranks
trap '' TERM USR1 USR2
trap wait EXIT
rm -f "$started"
[[ -z $signalled ]] || end_if_cancelled

# This reads the run's status, exits 75 if the job should run again, and prints the nodes to avoid.
failing=$("${python[@]}" -m hardy.launch.requeue --max-idle="$max_idle_requeues" "$code")
code=$?
((code == 75)) || end $code
for _ in {1..10}; do
    end_if_cancelled
    [[ $state != requeued && -z $next ]] || break
    [[ $state == unknown ]] || { say "requeueing job $job" && timeout 10 scontrol requeue "$job"; }
done
if [[ $state != requeued && -z $next ]] && ! submit_next "$@"; then
    say "job $job can neither be requeued nor submit the next, so the run stops here. Submit it again." && exit 75
fi
[[ -z $next ]] || is_job_in "$next" PENDING || say "job $next is no longer queued. To go on, submit the run again."
if [[ $failing && $(ask -o ,%n) == , ]] && exclude=$(retry answer scontrol show hostnames "$failing$(ask -o ,%x)"); then
    others=$(retry answer sinfo --noheader --Node --partition="$SLURM_JOB_PARTITION" -o %N | grep -cvxF "$exclude")
    ((others < SLURM_JOB_NUM_NODES)) ||
        retry timeout 10 scontrol update JobId="${next:-$job}" ExcNodeList="${exclude//$'\n'/,}"
fi
exit 75
