# siw allocates plain queue pairs, so the preloaded library must read nothing past their end.
echo 'slipring run on Soft-iWARP'
WRITE=(ib_write_bw --rdma_cm --ib-dev siw0 --CPU-freq --size 4096 --iters 10 --tx-depth 4)
"${WRITE[@]}" >/dev/null &
until rdma resource show cm_id | grep -q LISTEN; do sleep 0.2; done
slipring run -- valgrind --quiet --error-exitcode=99 --undef-value-errors=no "${WRITE[@]}" 192.0.2.1
wait $!
