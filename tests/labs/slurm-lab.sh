#!/usr/bin/env bash
# A real multi-node SLURM cluster on one Linux machine.
#
# Each host (login, node1..nodeN) has its own network, UTS, mount and PID
# namespace. The hosts meet on a bridge in one more namespace and have no route
# out. They share the machine's file system, as a cluster shares NFS.
#
# Where the machine has the version 1 memory and devices cgroups, each node gets
# cgroups of its own, and SLURM confines every step as a site's would:
#   - A job gets 16000M for each CPU, unless it asks: --mem=300M kills for real.
#   - The GPUs are $SLURMLAB_DIR/dev/gpu0, 1, ... No driver is behind them, so
#     opening one gives ENXIO if the step has it, and EPERM if it does not.
#
# A node's prolog runs $SLURMLAB_DIR/hooks/prolog.NODE with sh, if that file
# exists, and its epilog likewise. Write "sleep 70" or "exit 1" into one.
#
# Needs root and: slurmctld slurmd slurm-client munge iproute2 util-linux
set -euo pipefail

usage() {
    cat <<'END'
usage: slurm-lab.sh COMMAND [ARGS]

  up [N]                     start a cluster of N nodes (default 4, 2 to 250)
  exec [OPTS] [--] CMD...    run CMD on the login host as the user "lab"
      --root                   as root
      --on HOST                on another host
  kill-node [--reset] NODE   power NODE off: peers hear nothing
                             (--reset keeps the link up: peers get TCP resets)
  start-node NODE            boot a killed node
  cut NODE | heal NODE       unplug or replug NODE; its processes go on
  home                       print the shared home folder of the user "lab"
  down                       stop everything and delete the lab's folder

environment:
  SLURMLAB_NAME    prefix of the namespaces (default slurmlab); labs with
                   different names can run side by side
  SLURMLAB_DIR     the lab's folder (default $TMPDIR/$SLURMLAB_NAME)
  SLURMLAB_GPUS    fake GPUs per node (default 4)
  SLURMLAB_EXPORT  folders, split by colons, that every host sees as
                   $SLURMLAB_DIR/export/0, 1, ..., even if the user "lab" may
                   not enter their parents
  SLURMLAB_CONF    extra slurm.conf lines, which override the lab's own
END
}

NAME=${SLURMLAB_NAME:-slurmlab}
DIR=$(realpath -m "${SLURMLAB_DIR:-${TMPDIR:-/tmp}/$NAME}")
GPUS=${SLURMLAB_GPUS:-4}
SELF=$(realpath "${BASH_SOURCE[0]}")
SWITCH=$NAME-switch
SUBNET=10.77.0
LAB_UID=47000
GPU_MAJOR=60 # reserved for local use, so no driver has it
CONTROLLERS=(memory devices)
PATH=$PATH:/usr/sbin:/sbin

die() {
    echo "slurm-lab: $*" >&2
    exit 1
}

# wait_for SECONDS CMD...: poll until CMD succeeds.
wait_for() {
    local deadline=$((SECONDS + $1))
    shift
    until "$@"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.05
    done
}

address() {
    if [[ $1 == login ]]; then echo "$SUBNET.254"; else echo "$SUBNET.${1#node}"; fi
}

need_host() {
    [[ -f $DIR/hosts.list ]] || die "no lab in $DIR; run 'up' first"
    grep -qxF -- "$1" "$DIR/hosts.list" || die "no such host: '$1'"
}

need_node() {
    need_host "$1"
    [[ $1 != login ]] || die "login is not a compute node"
}

# Print the PID of a host's init. Fails if the host is off, or if the PID has
# since gone to a process outside the lab.
init_pid() {
    local pid
    { read -r pid <"$DIR/run/$1.pid"; } 2>/dev/null || return 1
    [[ /proc/$pid/ns/net -ef /run/netns/$NAME-$1 ]] && echo "$pid"
}

is_off() { ! init_pid "$1" >/dev/null; }
is_empty() { [[ -z $(ip netns pids "$NAME-$1" 2>/dev/null) ]]; }

confines() { [[ -s $DIR/cgroups.list ]]; }

# The lab's cgroups go below the caller's, so that the caller's limits hold.
make_cgroups() {
    local controller own
    for controller in "${CONTROLLERS[@]}"; do
        own=/sys/fs/cgroup/$controller$(sed -n "s/^[0-9]*:$controller://p" /proc/self/cgroup)
        if [[ ! -e $own/tasks ]] || ! mkdir -p "$own/$NAME" 2>/dev/null; then
            remove_cgroups ""
            : >"$DIR/cgroups.list"
            return
        fi
        echo "$own/$NAME" >>"$DIR/cgroups.list"
    done
}

remove_tree() { [[ ! -d $1 ]] || find "$1" -depth -type d -delete 2>/dev/null; }

# remove_cgroups HOST: those of one host, or with "" all of the lab's.
remove_cgroups() {
    local cgroup
    confines || return 0
    while read -r cgroup; do
        wait_for 20 remove_tree "$cgroup/$1" || die "$cgroup/$1 still has processes"
    done <"$DIR/cgroups.list"
}

write_config() {
    local n=$1 half=$((($1 + 1) / 2)) host i hook task_plugin=task/none
    mkdir -p "$DIR"/{etc/slurm,dev,home,hooks,log,munge,run,spool,state}
    chown "$LAB_UID:$LAB_UID" "$DIR/home"

    # These replace their namesakes in /etc inside the lab only.
    {
        echo "127.0.0.1 localhost"
        while read -r host; do echo "$(address "$host") $host"; done <"$DIR/hosts.list"
    } >"$DIR/etc/hosts"
    printf '%s: files\n' passwd group hosts services protocols >"$DIR/etc/nsswitch.conf"
    echo "nameserver 127.0.0.1" >"$DIR/etc/resolv.conf"
    { echo "lab:x:$LAB_UID:$LAB_UID::$DIR/home:/bin/bash"; cat /etc/passwd; } >"$DIR/etc/passwd"
    { echo "lab:x:$LAB_UID:"; cat /etc/group; } >"$DIR/etc/group"

    tr : '\n' <<<"${SLURMLAB_EXPORT:-}" >"$DIR/exports.list"

    (umask 077 && head -c 128 /dev/urandom >"$DIR/etc/munge.key")

    # SLURM wants a device file per GPU, and confines them by their numbers.
    for ((i = 0; i < GPUS; i++)); do
        mknod -m 666 "$DIR/dev/gpu$i" c "$GPU_MAJOR" "$i"
        echo "Name=gpu Type=fake File=$DIR/dev/gpu$i Flags=nvidia_gpu_env"
    done >"$DIR/etc/slurm/gres.conf"

    cat >"$DIR/etc/slurm/topology.conf" <<END
SwitchName=leaf1 Nodes=node[1-$half]
SwitchName=leaf2 Nodes=node[$((half + 1))-$n]
SwitchName=spine Switches=leaf[1-2]
END

    # Even with no cgroups, naming v1 keeps slurmd from asking systemd for a scope.
    echo "CgroupPlugin=cgroup/v1" >"$DIR/etc/slurm/cgroup.conf"
    if confines; then
        task_plugin=task/cgroup
        printf '%s=yes\n' ConstrainDevices ConstrainRAMSpace >>"$DIR/etc/slurm/cgroup.conf"
        if [[ -e /sys/fs/cgroup/memory/memory.memsw.limit_in_bytes ]]; then
            echo ConstrainSwapSpace=yes >>"$DIR/etc/slurm/cgroup.conf"
        fi
    fi

    for hook in prolog epilog; do
        cat >"$DIR/etc/$hook" <<END
#!/bin/sh
hook="$DIR/hooks/$hook.\$SLURMD_NODENAME"
[ ! -e "\$hook" ] || PATH=/usr/bin:/bin exec sh "\$hook"
END
        chmod +x "$DIR/etc/$hook"
    done

    cat >"$DIR/etc/slurm/slurm.conf" <<END
ClusterName=lab
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket=$DIR/munge/socket
StateSaveLocation=$DIR/state
SlurmdSpoolDir=$DIR/spool/%n
SlurmctldPidFile=$DIR/run/slurmctld.lock
SlurmdPidFile=$DIR/run/slurmd-%n.lock
SlurmctldLogFile=$DIR/log/slurmctld.log
SlurmdLogFile=$DIR/log/slurmd-%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=$task_plugin
Prolog=$DIR/etc/prolog
Epilog=$DIR/etc/epilog
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=16000
TopologyPlugin=topology/tree
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
SrunPortRange=61001-63000
# Believe the node sizes below, whatever the machine has.
SlurmdParameters=config_overrides
# Shorter than SLURM's defaults, so that tests do not wait.
SlurmdTimeout=10
KillWait=5
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
NodeName=node[1-$n] CPUs=8 RealMemory=128000 Gres=gpu:fake:$GPUS
PartitionName=batch Nodes=ALL Default=YES PriorityTier=1 GraceTime=10
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
${SLURMLAB_CONF:-}
END
}

plug_in() {
    local ns=$NAME-$1 ip mac
    ip=$(address "$1")
    printf -v mac '02:00:00:00:00:%02x' "${ip##*.}" # the same after a reboot
    ip netns add "$ns"
    ip -n "$SWITCH" -batch - <<END
link add $1 type veth peer name eth0 address $mac netns $ns
link set $1 master br0 up
END
    ip -n "$ns" -batch - <<END
link set lo up
link set eth0 addrgenmode none
addr add $ip/24 dev eth0
link set eth0 up
END
}

boot() {
    env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin SLURMLAB_NAME="$NAME" SLURMLAB_DIR="$DIR" \
        setsid --fork nsenter --net="/run/netns/$NAME-$1" \
        bash "$SELF" _enter "$1" </dev/null >>"$DIR/log/$1.console" 2>&1
}

# Start a host's init in cgroups of its own, which it takes for the root ones.
host_enter() {
    local cgroup
    if confines; then
        while read -r cgroup; do
            mkdir -p "$cgroup/$1"
            echo $$ >"$cgroup/$1/cgroup.procs"
        done <"$DIR/cgroups.list"
    fi
    exec unshare --cgroup --uts --ipc --mount --pid --fork bash "$SELF" _init "$1"
}

mount_cgroups() {
    local controller
    mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
    for controller in "${CONTROLLERS[@]}"; do
        mkdir "/sys/fs/cgroup/$controller"
        mount -t cgroup -o "$controller" cgroup "/sys/fs/cgroup/$controller"
    done
}

# PID 1 of a host. Killing it kills every process on the host.
host_init() {
    local host=$1 file pid exported=0
    (($$ == 1)) || die "_init is internal"
    cd /
    read -r pid _ </proc/self/stat # still the machine's /proc, so the outer PID
    mount -t proc proc /proc
    if confines; then umount --lazy /sys/fs/cgroup; fi # or /proc/mounts would go on listing them
    mount -t sysfs sysfs /sys
    if confines; then mount_cgroups; fi
    mount -t tmpfs tmpfs /dev/shm
    for file in hosts nsswitch.conf resolv.conf passwd group slurm; do
        mount --bind "$DIR/etc/$file" "/etc/$file"
    done
    while read -r file; do
        [[ $file ]] || continue
        mkdir -p "$DIR/export/$exported"
        mount --bind "$file" "$DIR/export/$((exported++))"
    done <"$DIR/exports.list"
    hostname "$host"
    echo "$pid" >"$DIR/run/$host.pid"

    # One munged per host, at the same path on each.
    mount -t tmpfs -o mode=755 tmpfs "$DIR/munge"
    munged --foreground --force --key-file="$DIR/etc/munge.key" \
        --socket="$DIR/munge/socket" --pid-file="$DIR/munge/pid" \
        --seed-file="$DIR/munge/seed" &
    wait_for 10 test -S "$DIR/munge/socket"

    if [[ $host == login ]]; then
        slurmctld -D &
    else
        rm -rf "${DIR:?}/spool/$host"
        mkdir "$DIR/spool/$host"
        # -b reports a reboot, so that the controller drops the node's old jobs.
        slurmd -D -b -N "$host" &
    fi
    sleep infinity &
    wait # reaps orphans too
}

power_off() {
    local pid
    if pid=$(init_pid "$1"); then kill -KILL "$pid"; fi
}

cmd_exec() {
    local host=login user=lab home=$DIR/home pid
    while (($#)); do
        case $1 in
            --root) user=root && shift ;;
            --on) host=${2:?--on needs a host} && shift 2 ;;
            --) shift && break ;;
            *) break ;;
        esac
    done
    (($#)) || die "exec needs a command"
    need_host "$host"
    pid=$(init_pid "$host") || die "$host is off"

    # Start in the caller's folder if the user may enter it, else at home.
    # shellcheck disable=SC2016
    exec nsenter --target "$pid" --net --uts --ipc --mount --pid \
        setpriv --reuid="$user" --regid="$user" --clear-groups \
        env -u SLURM_CONF HOME="$home" USER="$user" LOGNAME="$user" \
        sh -c 'cd "$0" 2>/dev/null || cd; exec "$@"' "$PWD" "$@"
}

all_idle() { [[ $( (cmd_exec sinfo -h -p batch -o '%t %D') 2>/dev/null) == "idle $1" ]]; }

cmd_up() {
    local n=${1:-4} tool host
    if ! [[ $n =~ ^[1-9][0-9]*$ ]] || ((n < 2 || n > 250)); then die "N must be 2 to 250"; fi
    [[ $GPUS =~ ^[1-9][0-9]*$ ]] || die "SLURMLAB_GPUS must be 1 or more"
    for tool in slurmctld slurmd sinfo munged ip nsenter unshare setpriv; do
        command -v "$tool" >/dev/null || die "$tool is not installed"
    done
    [[ ! -e $DIR ]] || die "$DIR exists; if it is an old lab, run 'down' first"
    [[ ! -e /run/netns/$SWITCH ]] || die "a lab named $NAME is already up"

    umask 022
    mkdir -p "$DIR"
    { echo login; seq -f 'node%g' "$n"; } >"$DIR/hosts.list"
    trap 'tail -n 5 "$DIR"/log/{login,node1}.console >&2 || true; cmd_down' EXIT
    make_cgroups
    write_config "$n"

    ip netns add "$SWITCH"
    ip -n "$SWITCH" link add br0 up type bridge
    while read -r host; do plug_in "$host"; done <"$DIR/hosts.list"

    boot login
    wait_for 20 grep -qs 'Running as primary' "$DIR/log/slurmctld.log" ||
        die "slurmctld did not start"
    for host in $(seq -f 'node%g' "$n"); do boot "$host"; done
    wait_for $((30 + n)) all_idle "$n" || die "not all nodes came up"
    trap - EXIT
    echo "$n nodes up; logs in $DIR/log"
}

cmd_kill_node() {
    local link=down
    if [[ ${1:-} == --reset ]]; then link=up && shift; fi
    need_node "${1:-}"
    ip -n "$SWITCH" link set "$1" "$link"
    power_off "$1"
    wait_for 20 is_empty "$1" || die "$1 still has processes"
    remove_cgroups "$1"
}

cmd_start_node() {
    need_node "${1:-}"
    is_off "$1" || die "$1 is running"
    # A new network stack, so that no socket outlives the reboot.
    ip -n "$SWITCH" link del "$1"
    ip netns del "$NAME-$1"
    plug_in "$1"
    boot "$1"
    wait_for 10 init_pid "$1" >/dev/null || die "$1 did not boot"
}

cmd_down() {
    local hosts host
    [[ -f $DIR/hosts.list ]] || return 0
    mapfile -t hosts <"$DIR/hosts.list"
    for host in "${hosts[@]}"; do power_off "$host"; done
    for host in "${hosts[@]}"; do
        wait_for 20 is_off "$host" || die "$host did not stop"
    done
    for host in "${hosts[@]}" switch; do
        if [[ -e /run/netns/$NAME-$host ]]; then ip netns del "$NAME-$host"; fi
    done
    remove_cgroups ""
    rm -rf --one-file-system "$DIR"
}

command=${1:-help}
shift || true
case $command in
    help | -h | --help) usage && exit ;;
    home) echo "$DIR/home" && exit ;;
esac
((EUID == 0)) || die "must run as root"
case $command in
    up) cmd_up "$@" ;;
    exec) cmd_exec "$@" ;;
    kill-node) cmd_kill_node "$@" ;;
    start-node) cmd_start_node "$@" ;;
    cut) need_node "${1:-}" && ip -n "$SWITCH" link set "$1" down ;;
    heal) need_node "${1:-}" && ip -n "$SWITCH" link set "$1" up ;;
    down) cmd_down ;;
    _enter) host_enter "$@" ;;
    _init) host_init "$@" ;;
    *) usage >&2 && exit 2 ;;
esac
