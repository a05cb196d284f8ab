# With huge pages reserved, a large ring in shared memory uses them, and gives them back. One on verbs is private
# memory, where they could fault after a fork.
echo 32 >/proc/sys/vm/nr_hugepages
free_pages() { awk '/HugePages_Free/ { print $2 }' /proc/meminfo; }

for transport in shm verbs; do
    slipring perf ring rate --size 1M --transport "$transport" --seconds 2 &
    used=no
    while kill -0 $! 2>/dev/null; do
        [ "$(free_pages)" = 32 ] || used=yes
        sleep 0.1
    done
    wait $!
    [ "$(free_pages)" = 32 ]
    [[ $transport-$used =~ shm-yes|verbs-no ]]
done
