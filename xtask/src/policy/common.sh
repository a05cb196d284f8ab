# What the tests and the benchmarks of policy share. They run as root in a guest.
export SLIPRING_DEVICE=rxe0 SLIPRING_TRANSPORT=verbs

# within CGROUP COMMAND...
within() (
    mkdir -p "/sys/fs/cgroup/$1"
    echo $BASHPID >"/sys/fs/cgroup/$1/cgroup.procs"
    exec "${@:2}"
)

# listening PORT
listening() { until ss -Htln "sport = :$1" | grep -q .; do sleep 0.2; done; }

# Starts a broker, and keeps everyone but root from the devices.
start_broker() {
    chmod 700 /dev/infiniband
    [ -e /run/bin ] || install -D "$(command -v slipring)" /run/bin/slipring
    slipring broker "$@" >/run/broker.log &
    BROKER=$!
    until grep -qs listening /run/broker.log; do kill -0 $BROKER; sleep 0.2; done
}

stop_broker() {
    kill -9 $BROKER
    wait $BROKER 2>/dev/null || true
    rm /run/broker.log
}

TENANT=(setpriv --reuid 65534 --regid 65534 --clear-groups /run/bin/slipring)
