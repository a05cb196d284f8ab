# With huge pages reserved, a large ring uses them, and gives them back.
echo 32 >/proc/sys/vm/nr_hugepages
free_pages() { awk '/HugePages_Free/ { print $2 }' /proc/meminfo; }

for transport in shm verbs; do
    slipring perf ring rate --size 1M --transport "$transport" --seconds 2 &
    while [ "$(free_pages)" = 32 ]; do
        kill -0 $!
        sleep 0.1
    done
    wait $!
    [ "$(free_pages)" = 32 ]
done
