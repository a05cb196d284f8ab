# Checked data crosses a link that loses 1% of its packets in each direction. Guest 1 serves.
tc qdisc add dev eth0 root netem loss 1%
# Resend after 67 ms. A lost last packet costs that much.
export SLIPRING_RETRY_TIMEOUT=14

if [ "$GUEST" = 1 ]; then
    slipring serve --listen 192.0.2.1:7471 &
    busybox nc -l -p 7472 </dev/null
    tc qdisc del dev eth0 root
    timeout 300 "$FAILOVER" server
    exit
fi

until (: </dev/tcp/192.0.2.1/7471) 2>/dev/null; do sleep 0.2; done
trap ': </dev/tcp/192.0.2.1/7472' EXIT

# No transport is named: the handshake must pass over shm and prove verbs.
run() {
    echo "slipring perf $*"
    local tries=0
    # By chance a long WRITE can use up the adapter's seven tries. That rightly ends a bare ring.
    until slipring perf "$@" --peer 192.0.2.1:7471 2>&1 | tee /run/report; do
        [ "$1" = ring ] && grep -q 'adapter does not answer' /run/report && ((++tries < 5)) || exit
    done
    # Under loss Soft-RoCE sometimes fails a READ, and a channel may then end on TCP.
    grep -qE '^(transport +verbs|moved)' /run/report
    grep -q 'shm: the peer is on another host' /run/report
}
run ring rate --count 200000
run ring rate --size 1M --count 8
run ring rate --size 1000 --count 5000 --slots 128 --slot-bytes 192 --wait sleep
run ring rate --count 50000 --tail-by-completion --head-by-pull
run ring latency --count 300 --wait sleep
SLIPRING_RDMA_CM=true run ring rate --count 50000
run channel rate --count 100000
run channel rate --size 1M --count 8
run channel latency --count 200 --wait sleep
run stream rate --size 64k --count 100
run rpc rate --count 5000
SLIPRING_RDMA_CM=true run channel rate --size 5000 --count 1000

tc -s qdisc show dev eth0 | tee /run/report
grep -q 'dropped [1-9]' /run/report

# The RDMA link is broken and restored under two channels. This comes last: rdma_cm does not recover.
trap - EXIT
: </dev/tcp/192.0.2.1/7472
tc qdisc del dev eth0 root
"$FAILOVER" client
