# Checked data crosses a link that loses 1% of its packets in each direction. Guest 1 serves.
tc qdisc add dev eth0 root netem loss 1%
# Resend after 67 ms. A lost last packet costs that much.
export SLIPRING_RETRY_TIMEOUT=14

if [ "$GUEST" = 1 ]; then
    slipring serve --listen 192.0.2.1:7471 &
    busybox nc -l -p 7472 </dev/null
    exit
fi

until (: </dev/tcp/192.0.2.1/7471) 2>/dev/null; do sleep 0.2; done
trap ': </dev/tcp/192.0.2.1/7472' EXIT

# No transport is named: the handshake must pass over shm and prove verbs.
run() {
    echo "slipring perf ring $*"
    slipring perf ring "$@" --peer 192.0.2.1:7471 | tee /run/report
    grep -q '^transport  *verbs' /run/report
    grep -q 'shm: the peer is on another host' /run/report
}
run rate --count 200000
run rate --size 1M --count 8
run rate --size 1000 --count 5000 --slots 128 --slot-bytes 192 --wait sleep
run rate --count 50000 --tail-by-completion --head-by-pull
run latency --count 300 --wait sleep
SLIPRING_RDMA_CM=true run rate --count 50000

tc -s qdisc show dev eth0 | tee /run/report
grep -q 'dropped [1-9]' /run/report
