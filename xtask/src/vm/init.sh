#!/busybox sh
# The first process of a guest. It mounts the host's files read-only, and runs /job among them.
/busybox mkdir -p /bin /dev /host
/busybox --install -s /bin
export PATH=/bin
mount -t devtmpfs devices /dev
for module in /modules/*.ko; do
    insmod "$module"
done

mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=524288 host /host
for mounted in proc:proc sysfs:sys devtmpfs:dev tmpfs:run; do
    mount -t "${mounted%:*}" guest "/host/${mounted#*:}"
done
mount -t cgroup2 guest /host/sys/fs/cgroup
mkdir -p /host/dev/shm
mount -t tmpfs guest /host/dev/shm
ln -s /proc/self/fd /host/dev/fd
cp /job /host/run/job

chroot /host /bin/bash /run/job
echo "@status $?"
poweroff -f
