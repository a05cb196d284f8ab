# Both ports claim 400 Gb/s. An emulated round trip is long, so queue pairs are deep, rings grow and READs are long.
for rail in 0 1; do
    ethtool --change "eth$rail" speed 400000 duplex full
    grep '^400 Gb' "/sys/class/infiniband/rxe$rail/ports/1/rate"
done

if [ "$GUEST" = 1 ]; then
    slipring serve --listen 0.0.0.0:7473 &
    server=$!
    busybox nc -l -p 7474 </dev/null >/run/verdict
    kill $server
    grep -q passed /run/verdict
else
    until (: </dev/tcp/198.51.100.1/7473) 2>/dev/null; do sleep 0.2; done
    verdict=failed
    trap 'echo $verdict >/dev/tcp/198.51.100.1/7474' EXIT
    for rails in 1 2; do
        for load in 'stream rate --size 64k --count 400' 'channel rate --size 1M --count 16'; do
            SLIPRING_RAILS=$rails slipring perf $load --transport verbs --peer 198.51.100.1:7473
        done
    done
    verdict=passed
fi
