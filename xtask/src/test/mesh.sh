# A mesh of two hosts, whose handshakes use eth1. Cutting eth0 breaks RDMA there, and no TCP. Guest 2 asks.
export SLIPRING_KEY_FILE=/run/mesh.key
echo 'a key for two test guests' >$SLIPRING_KEY_FILE
# This also reads the libraries, which in a cold guest can take longer than a ping allows.
slipring doctor >/run/report || { cat /run/report; exit 1; }
slipring serve --listen "198.51.100.$GUEST:7473" &
trap "kill $!" EXIT

if [ "$GUEST" = 1 ]; then
    busybox nc -l -p 7474 </dev/null
    exit
fi

for guest in 1 2; do
    until (: <"/dev/tcp/198.51.100.$guest/7473") 2>/dev/null; do sleep 0.2; done
done
trap "kill $!; : </dev/tcp/198.51.100.1/7474" EXIT
printf '# two guests\r\n198.51.100.1:7473\r\n198.51.100.2:7473\r\n' >/run/hosts

# pings STATUS ARGUMENT...
pings() {
    echo "slipring ping ${*:2}"
    local status=0
    slipring ping --timeout 30 "${@:2}" >/run/report || status=$?
    cat /run/report
    [ $status = "$1" ]
}
# shows COUNT PATTERN
shows() { [ "$(grep -cE "$2" /run/report)" = "$1" ]; }

pings 0 --mesh /run/hosts
shows 2 ' verbs [0-9]'
# TCP by choice is no fault.
SLIPRING_TRANSPORT=tcp pings 0 198.51.100.1:7473
pings 0 198.51.100.1:7473
shows 2 '^path .* works'

tc qdisc add dev eth0 root netem loss 100%
pings 3 --mesh /run/hosts
shows 2 'verbs DEGRADED'
shows 2 'rxe0:1: .*(does not answer|did not connect)'
shows 0 'rxe1'
SLIPRING_DEVICE=rxe0 pings 3 198.51.100.1:7473
shows 1 '^transport +tcp'
shows 1 'fell back to TCP'
tc qdisc del dev eth0 root
