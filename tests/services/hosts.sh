#!/usr/bin/env bash
# Private test hosts (login, node1, node2, node3) on a network of their own. Needs root and iproute2.
#   hosts.sh up DIR                    start those that are not running
#   hosts.sh run DIR HOST COMMAND...   run a command on one, in the current folder
#   hosts.sh crash DIR HOST            end one with all its processes, like a power cut
#   hosts.sh down DIR                  end them all
# Each has its own name, address, process ids and /dev/shm, and sees this machine's files. No route leads out.
# TEST_HOSTS_SHARE lists folders, separated by colons, that every user of the hosts must be able to reach.
# With TEST_HOSTS_LOOPBACK=1, each node resolves its own name to 127.0.1.1, as a default Debian does.
set -euo pipefail

[[ $# -ge 2 && $1 =~ ^(up|run|crash|down|init)$ ]] || { sed -n '2,6s/^# //p' "$0" >&2; exit 2; }
dir=$(realpath -m "$2")
hosts=(login node1 node2 node3)
subnet=10.213.0

wait_for() {
    local deadline=$((SECONDS + $1))
    until "${@:2}"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.05
    done
}

# Sets pid to the host's first process. A recorded pid counts only while it still belongs to this folder.
alive() { pid=$(cat "$dir/$1.host" 2>/dev/null) && [[ -n $pid ]] && grep -qszxF "$dir" "/proc/$pid/cmdline"; }
dead() { ! alive "$1"; }

run() {
    alive "$1" || { echo "$1 is not running" >&2; return 1; }
    nsenter --target "$pid" --net --uts --pid --mount --wdns="$PWD" -- "${@:2}"
}

# Within a host, cover any private parent of a shared folder with an open one that holds only such folders.
share_folders() {
    local folders folder parent index
    IFS=: read -ra folders <<<"${TEST_HOSTS_SHARE:-}"
    for index in "${!folders[@]}"; do
        mount --mkdir --bind "${folders[index]}" "$dir/share/$index"
    done
    for index in "${!folders[@]}"; do
        folder=${folders[index]} parent=${folders[index]}
        while parent=$(dirname "$parent") && [[ $parent != / ]]; do
            [[ ! -d $parent || $(stat -c %A "$parent") == *[xt] ]] || mount -t tmpfs -o mode=755 tmpfs "$parent"
        done
        [[ -d $folder ]] || mount --mkdir --bind "$dir/share/$index" "$folder"
    done
}

# A host's first process. When it ends, the kernel ends all the others.
init() {
    local outer_pid
    read -r outer_pid _ </proc/self/stat # /proc is still this machine's.
    mount -t proc proc /proc
    mount -t tmpfs tmpfs /dev/shm # OpenMP names a file there after the pid, and the hosts' pids repeat.
    hostname "$1"
    ip link set lo up
    for file in hosts nsswitch.conf passwd; do
        mount --bind "$dir/etc/$file" "/etc/$file"
    done
    if [[ ${TEST_HOSTS_LOOPBACK:-} && $1 != login ]]; then
        sed "s/.* $1$/127.0.1.1 $1/" /etc/hosts >"$dir/etc/hosts-$1"
        mount --bind "$dir/etc/hosts-$1" /etc/hosts
    fi
    share_folders
    echo "$outer_pid" >"$dir/$1.host"
    while :; do
        sleep infinity &
        wait # This also reaps orphans.
    done
}

configure() {
    mkdir -p "$dir/etc"
    echo "127.0.0.1 localhost" >"$dir/etc/hosts"
    for index in "${!hosts[@]}"; do
        echo "$subnet.$((index + 1)) ${hosts[index]}" >>"$dir/etc/hosts"
    done
    printf '%s: files\n' passwd group hosts services protocols >"$dir/etc/nsswitch.conf"
    # Signals reach different processes in root's jobs, so tests submit as this user.
    { cat /etc/passwd && echo "tester:x:4242:65534::$dir/home:/bin/bash"; } >"$dir/etc/passwd"
    install -d -o 4242 "$dir/home"
}

boot() {
    local host=${hosts[$1]} link=eth$1-$RANDOM
    setsid unshare --net --uts --mount --pid --fork bash "$0" init "$dir" "$host" \
        </dev/null &>>"$dir/hosts.log" &
    wait_for 20 alive "$host" || { echo "$host did not start: $(<"$dir/hosts.log")" >&2; return 1; }
    if [[ $host == login ]]; then
        run login ip link add eth0 address 02:00:00:00:01:00 type bridge
    else
        # A fixed address keeps the other hosts' ARP entries true across a crash.
        nsenter --target "$(<"$dir/login.host")" --net \
            ip link add "$link" up master eth0 type veth peer eth0 address "02:00:00:00:01:0$1" netns "$pid"
    fi
    run "$host" ip address add "$subnet.$(($1 + 1))/24" dev eth0
    run "$host" ip link set eth0 up
}

up() {
    alive login || configure
    for index in "${!hosts[@]}"; do
        alive "${hosts[index]}" || boot "$index"
    done
}

crash() {
    if alive "$1"; then
        kill -KILL "$pid"
        wait_for 20 dead "$1"
    fi
    rm -f "$dir/$1".*pid "$dir/$1.host"
}

down() {
    for host in "${hosts[@]}"; do
        crash "$host"
    done
}

"$1" "${@:3}"
