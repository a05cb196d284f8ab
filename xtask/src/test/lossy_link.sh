# Checked data crosses eth0 while that loses 1% of its packets in each direction. Guest 1 serves.
tc qdisc add dev eth0 root netem loss 1%

if [ "$GUEST" = 1 ]; then
    slipring serve --listen 0.0.0.0:7471 &
    busybox nc -l -p 7472 </dev/null
    kill $!
    tc qdisc del dev eth0 root
    exit
fi

until (: </dev/tcp/198.51.100.1/7471) 2>/dev/null; do sleep 0.2; done
trap ': </dev/tcp/198.51.100.1/7472' EXIT

# run ADDRESS ARGUMENT...: no transport is named, so the handshake must pass over shm and prove verbs. The run must
# then stay there.
run() {
    echo "slipring perf ${*:2}"
    slipring perf "${@:2}" --peer "$1:7471" 2>&1 | tee /run/report
    grep -qE '^transport +verbs' /run/report
    grep -q 'shm: the peer is on another host' /run/report
    if grep -q '^moved' /run/report; then return 1; fi
}
on_the_lossy_rail() { SLIPRING_DEVICE=rxe0 run 192.0.2.1 "$@"; }
on_both_rails() { run 198.51.100.1 "$@"; }
require_losses() {
    tc -s qdisc show dev eth0 | tee /run/report
    grep -q 'dropped [1-9]' /run/report
}

on_the_lossy_rail ring rate --count 50000
on_the_lossy_rail ring rate --size 1000 --count 2000 --slots 128 --slot-bytes 192 --wait sleep
on_the_lossy_rail ring rate --count 20000 --tail-by-completion --head-by-pull
on_the_lossy_rail ring latency --count 200 --wait sleep
SLIPRING_RDMA_CM=true on_the_lossy_rail ring rate --count 20000
on_the_lossy_rail channel rate --count 50000
on_the_lossy_rail channel latency --count 200 --wait sleep
on_the_lossy_rail rpc rate --count 2000

# Long messages go by READ. Under loss Soft-RoCE sometimes fails a READ and its queue pair, and then the rail that
# loses nothing must keep the channel on verbs.
on_both_rails channel rate --size 1M --count 8
on_both_rails stream rate --size 64k --count 100
SLIPRING_RDMA_CM=true on_both_rails channel rate --size 5000 --count 1000
require_losses

# An adapter tries a WRITE seven times, and then rightly ends a bare ring. A WRITE of 256 packets would now and again
# meet that many losses at 1%. At 0.2% it does not, and 8,000 packets still meet some.
tc qdisc del dev eth0 root
tc qdisc add dev eth0 root netem loss 0.2%
on_the_lossy_rail ring rate --size 1M --count 32
require_losses
tc qdisc del dev eth0 root
