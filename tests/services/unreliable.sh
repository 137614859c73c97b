#!/bin/bash
# Stands in for a scheduler's command, under that command's name, and fails every third call from the first on.
# The failures take turns: an error after the command has worked, an error, silence. Each is noted in ../failures.
# The fourth failure of squeue is a hang. Root's calls always work.
name=${0##*/} notes=${0%/*}/..
real=/usr/bin/$name
((EUID)) || exec "$real" "$@"

# shellcheck disable=SC2016
count=$(flock "$notes/failures" bash -c 'echo >>"$0"; wc -l <"$0"' "$notes/$name.calls")
((count % 3 == 1)) || exec "$real" "$@"
kinds=(lost error silence)
kind=${kinds[count / 3 % 3]}
[[ $name != @(srun|qrsh) ]] || kind=error
[[ $name/$count != squeue/10 ]] || kind=hang
echo "$name $kind" >>"$notes/failures"
case $kind in
silence) exit 0 ;;
hang) exec sleep 600 ;;
lost) "$real" "$@" &>/dev/null ;;
esac
echo "$name: error: Socket timed out on send/recv operation" >&2
exit 1
