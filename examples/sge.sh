#!/bin/bash
# A Grid Engine job that reschedules itself until its run has finished. Copy it, and edit the top.
#   qsub examples/sge.sh examples/digits.py [arguments]
#   qsub -pe mpi 2 examples/sge.sh examples/digits.py [arguments]
#$ -S /bin/bash
#$ -N hardy
#$ -l h_rt=3600
#$ -o $JOB_NAME-$JOB_ID.out
#$ -cwd -V -j y -r y -notify

# Add what only a login shell defines, such as `module`. The job's own variables keep their values.
job_variables=$(export -p)
eval "$(bash -lc '{ export -p; declare -f; } >&3' 3>&1 >/dev/null </dev/null)"
eval "$job_variables"
# module load cuda

python=(python3) # In a container: (apptainer exec --nv hardy.sif python3)
train=("$@")
cpus_per_rank=1
time_limit=3600 # h_rt in seconds. If empty, the ranks ask Grid Engine.
max_idle_requeues=5

# From here on, nothing depends on the job.
set +eu +o pipefail # The job must outlive its ranks to requeue itself.
task=${SGE_TASK_ID#undefined}
job=$JOB_ID${task:+.$task}
trap '' USR1 USR2 # Grid Engine's warnings are for the ranks, and would end this script and qrsh.
say() { echo "hardy: $*" >&2; }
# Any call to Grid Engine may fail, hang or print nothing.
ask() {
    for pause in 0 0 0 0 1 1 2 4; do
        sleep $pause && text=$(timeout $((5 + 5 * pause)) "$@") && [[ $text ]] && echo "$text" && return
    done
    ! say "Grid Engine keeps failing: $*"
}

# Exit 99 reschedules only before h_rt. So the ranks save and exit early, and are killed if they do not.
unset HARDY_DEADLINE
patience=0
if [[ $time_limit ]]; then
    margin=$((time_limit < 240 ? time_limit / 4 : 60))
    export HARDY_DEADLINE=$(($(date +%s) - SECONDS + time_limit - margin))
    patience=$((time_limit - margin / 2 > SECONDS ? time_limit - margin / 2 - SECONDS : 1))
fi
# The ranks note in this file where their run folder is.
export HARDY_RUN_DIR_FILE=$PWD/.hardy/sge-$job.run
mkdir -p .hardy && : >"$HARDY_RUN_DIR_FILE" || exit

# "HOST RANKS" for each host with enough slots for a rank, this one first.
hosts=("$HOSTNAME 1")
[[ -z $PE_HOSTFILE ]] || mapfile -t hosts < <(awk -v cpus="$cpus_per_rank" '
    !($1 in slots) { names[++count] = $1 }
    { slots[$1] += $2 }
    END { for (i = 1; i <= count; i++) if ((n = int(slots[names[i]] / cpus)) || i == 1) print names[i], n ? n : 1 }
' "$PE_HOSTFILE")
# The launcher restarts crashed ranks, but gives up the allocation if one host is to blame twice.
run=("${python[@]}" -m hardy run --nnodes="${#hosts[@]}" --rdzv-backend=c10d --rdzv-id="$job.$$"
    --rdzv-endpoint="${hosts[0]% *}:$((20000 + (JOB_ID * 101 + task) % 10000))" --max-crashes-per-host=2)
# Grid Engine ends the job for good if it has to kill a qrsh task. So each quits when its input closes.
# shellcheck disable=SC2016
guard='trap "" USR1 USR2; "$@" & cat <&0 & wait -n; kill -KILL $(jobs -p) 2>/dev/null; exit 0'
exec 9< <(exec sleep infinity)
input=$!
for host in "${hosts[@]:1}"; do
    for pause in 0 1 1 2 4 8 15 30; do
        sleep $pause
        kill -0 $input 2>/dev/null || break
        # This host's GPUs may be another job's there.
        env -u CUDA_VISIBLE_DEVICES -u "SGE_HGR_${HARDY_GPU_RESOURCE:-gpu}" qrsh -inherit -V -cwd -noshell "${host% *}" \
            bash -c "$guard" guard "${run[@]}" --nproc-per-node="${host#* }" "${train[@]}" && break
    done <&9 &
done
timeout --foreground --signal=KILL "$patience" "${run[@]}" --nproc-per-node="${hosts[0]#* }" "${train[@]}"
code=$?
# Another host may still be saving, or may never answer again.
await_hosts() { for ((tick = 0; tick < $1 * 5; tick++)); do [[ $(jobs -r) ]] || break; sleep 0.2; done; }
await_hosts $((${margin:-60} / 6))
kill $input
await_hosts $((${margin:-60} / 6 + 1))

# This reads the run's status, exits 75 if the job should run again, and prints the hosts to avoid.
failing=$("${python[@]}" -m hardy.launch.requeue --max-idle="$max_idle_requeues" "$code")
code=$?
((code == 75)) || exit $code
if [[ $failing ]] && details=$(ask qstat -j "$JOB_ID"); then
    # qalter replaces all resource requests. With -w e it refuses a list that no host could meet.
    asked=$(sed -n 's/^hard resource_list: *//p' <<<"$details")
    wanted=$(grep -oP '(^|,)hostname=\K[^,]*' <<<"$asked")
    others=$(sed -E 's/(^|,)hostname=[^,]*//; s/^,//' <<<"$asked")
    ask qalter -w e -l "${others:+$others,}hostname=${wanted:+($wanted)&}!(${failing//,/|})" "$JOB_ID"
fi
say "rescheduling job $job"
# After exit 99 alone, Grid Engine 8.1 never lets the job use its other hosts again. And a site may forbid it.
if ((${NQUEUES:-1} > 1)) || ask qconf -sconf | grep -qiE 'FORBID_RESCHEDULE=(true|1)'; then
    # A call that seems to fail may have worked, and another would hit the job's next start.
    started() { ask qstat -u "$USER" | grep -E "^ *$JOB_ID ${task:+.* $task *$}" | awk '{ print $6, $7, $8 }'; }
    before=$(started)
    for _ in {1..8}; do
        timeout 10 qmod -rj "$job" | grep Pushed || [[ $(started) != "$before" ]] && exit 99
    done
    say "qmod keeps failing. If job $job does not run again, delete it and submit it again."
fi
exit 99
