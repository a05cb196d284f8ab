# Starts far memory's programs in a guest. $XTASK is this workspace's xtask.
export SLIPRING_TRANSPORT=verbs

# start NAME ARGUMENT...: runs `slipring far`, and waits for its first line. Its process id is then in $NAME.
start() {
    rm -f "/run/$1.out"
    slipring far "${@:2}" >"/run/$1.out" &
    declare -g "$1=$!"
    until [ -s "/run/$1.out" ]; do
        kill -0 $!
        sleep 0.1
    done
}

stop() {
    kill "$@"
    wait "$@"
}

# swap_on SERVER_FLAG...: swaps on a far disk.
swap_on() {
    start disk disk "$@" --size 128M --socket /run/far.sock --swap
    nbd-client -unix /run/far.sock /dev/nbd0 -block-size 4096 >/dev/null 2>&1
    mkswap --quiet /dev/nbd0
    swapon /dev/nbd0
}

swap_off() {
    swapoff /dev/nbd0
    nbd-client -disconnect /dev/nbd0 >/dev/null
    stop "$disk"
}

# page LIMIT MEBIBYTES WRITE_PERCENT SECONDS: runs the checked workload with only LIMIT resident.
page() (
    echo +memory >/sys/fs/cgroup/cgroup.subtree_control
    mkdir -p /sys/fs/cgroup/paging
    echo "$1" >/sys/fs/cgroup/paging/memory.max
    echo "$BASHPID" >/sys/fs/cgroup/paging/cgroup.procs
    exec "$XTASK" paging "${@:2}"
)

swapped_in() { awk '$1 == "pswpin" { print $2 }' /proc/vmstat; }
