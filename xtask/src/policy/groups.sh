# CoRD's experiment, with a Mbit/s for each of its Gbit/s. `cord groups` reads what this prints.
SEND=(ib_send_bw -d rxe0 -x 1 -F -s 65536 -n 100000000 --noPeak --events -t 1 -Q 1 -r 8 -u 20)
port=18000
slipring policy set / --rate-per-process 100kbit >/dev/null
for group in A:1 B:64; do
    for _ in $(seq 9); do
        port=$((port + 1))
        "${SEND[@]}" -q "${group#*:}" -p $port >/dev/null &
        listening $port
        within "${group%:*}" slipring run -- "${SEND[@]}" -q "${group#*:}" -p $port 127.0.0.1 >/dev/null &
    done
done
# The observer must get a core at once, however busy they are.
renice -n -20 $BASHPID >/dev/null
until [ "$(cord counts 0 | wc -w)" = 20 ]; do sleep 1; done
slipring policy clear --all >/dev/null

# limit CGROUP none|each:MBIT|all:MBIT
limit() {
    local each=none all=none
    case $2 in
    each:*) each=${2#*:}Mbit ;;
    all:*) all=${2#*:}Mbit ;;
    esac
    slipring policy set "$1" --rate $all --rate-per-process $each >/dev/null
}

for phase in 'none none' 'none each:4' 'each:6 each:4' 'each:3 each:8' 'each:3 all:30' 'all:40 all:60' 'none none'; do
    limit A "${phase% *}"
    limit B "${phase#* }"
    echo "phase $phase"
    cord counts 24
done
