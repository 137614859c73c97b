# Add what only a login shell defines, such as `module`. The job's own variables keep their values.
job_variables=$(export -p)
eval "$(bash -lc '{ export -p; declare -f; } >&3' 3>&1 >/dev/null </dev/null)"
eval "$job_variables"
