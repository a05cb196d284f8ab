# File bandwidth and paging. Each figure is the median of three runs.
median() { for _ in 1 2 3; do "$@"; done | sort -n | sed -n 2p; }

start server serve --listen 127.0.0.1:7472 --capacity 256M
mkdir /run/far /run/near
start mount mount --server 127.0.0.1:7472 /run/far

# bandwidth FOLDER MODE BLOCK
bandwidth() {
    fio --name=file --directory="$1" --rw="$2" --bs="$3" --size=64M --direct=1 --time_based --runtime=2 --minimal |
        awk -F';' '{ printf "%.1f\n", ($7 + $48) / 1024 }'
}
printf '\n| Direct file I/O, MiB a second | Far memory | tmpfs |\n|---|---|---|\n'
for run in 'write 1M' 'read 1M' 'randwrite 4k' 'randread 4k'; do
    echo "| $run | $(median bandwidth /run/far $run) | $(median bandwidth /run/near $run) |"
done
stop "$mount"

swap_on --server 127.0.0.1:7472
rate() { page "$@" | tail -n 1; }
printf '\n| Pages a second, of 64 MiB | All resident | 50%% | 25%% |\n|---|---|---|---|\n'
for writes in 5 25; do
    printf '| %s/%s |' $((100 - writes)) "$writes"
    for limit in max 32M 16M; do
        printf ' %s |' "$(median rate "$limit" 64 "$writes" 5)"
    done
    echo
done
swap_off
stop "$server"
