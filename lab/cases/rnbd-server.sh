# Linux's RNBD client against our server, over rxe.
source /lab/lib/rnbd.sh
soft_rdma rxe
second_address
truncate -s 128M /dev/shm/disk.img
start_server guest /dev/shm/disk.img other=mem:32M --protocols rnbd --port rnbd=1235 --fabric hardware --listen $SECOND
disk=$(new_disk eval "$(printed rnbd disk)")
check_file_system "$disk"
(($(du -m /dev/shm/disk.img | cut -f1) < 14)) # fstrim has freed fio's 16 MiB
blkdiscard -fz -o 4096 -l 1M "$disk" 2>/dev/null
cmp -i 4096:0 -n 1M "$disk" /dev/zero
[[ $(<"/sys/block/${disk#/dev/}/queue/fua") == 1 ]]
passed "the printed line, a file system, fio, fstrim and zeroing"

to="dest_port=1235 path=ip:$GUEST"
expect_warning 'Opening failed, server responded|map_device: failed, can.t open remote device|IO read request failed: error=-[12] '
refused 'not permitted' sessname=second $to device_path=disk
refused 'No such file' sessname=second $to device_path=/dev/shm/disk.img
reader=$(map_rnbd sessname=reader $to device_path=disk access_mode=ro)
successor=$(map_rnbd sessname=second $to device_path=disk access_mode=migration)
refused 'not permitted' sessname=third $to device_path=disk access_mode=migration
cmp -n 8M "$reader" /dev/shm/disk.img
shared=$(map_rnbd sessname=second $to device_path=other)
unmap_rnbd "$successor"; unmap_rnbd "$reader"; unmap_rnbd "$disk"
fio_verify "$shared" --size=4M
unmap_rnbd "$shared"
passed "access modes, and two devices in one session"

disk=$(map_rnbd sessname=polled $to device_path=disk nr_poll_queues=2)
check_file_system "$disk"
mount "$disk" /mnt/disk
fio_verify /mnt/disk/polled --ioengine=io_uring --hipri --size=4M --bsrange=4k-64k
umount /mnt/disk
fio_verify "$disk" --ioengine=io_uring --hipri --size=4M --bsrange=4k-64k
unmap_rnbd "$disk"
passed "poll queues, and fio's hipri"

disk=$(map_rnbd sessname=both dest_port=1235 path=ip:$GUEST,ip:$GUEST path=ip:$SECOND,ip:$SECOND device_path=disk)
expect_warning 'IO (read|write) request failed: error=-103|Failed IB_WR_LOCAL_INV: WR flushed'
fio_verify "$disk" --size=8M --bsrange=4k-32k --verify_backlog=64 --time_based --runtime=8 &
writer=$!
sleep 2
for path in /sys/class/rtrs-client/both/paths/*; do
  sleep 1; kill -STOP "$(</lab/serve.pid)"; sleep 0.2 # so that requests are in flight
  put "$path/disconnect" 1 &
  sleep 0.3; kill -CONT "$(</lab/serve.pid)"; wait $!
  sleep 0.5; put "$path/reconnect" 1
done
wait $writer
(($(awk '{ failovers += $6 } END { print failovers }' /sys/class/rtrs-client/both/paths/*/stats/rdma) > 0))
passed "either path is cut under verified writes"

sum=$(head -c 8M "$disk" | md5sum)
expect_warning '<disk@both> Device disconnected|CM event: timewait exit'
stop_server
start_server guest /dev/shm/disk.img --protocols rnbd --port rnbd=1235 --fabric hardware --listen $SECOND
for path in /sys/class/rtrs-client/both/paths/*; do eventually put "$path/reconnect" 1 2>/dev/null; done
eventually grep -qx open "/sys/block/${disk#/dev/}/rnbd/state"
[[ $(dd if="$disk" bs=1M count=8 iflag=direct status=none | md5sum) == "$sum" ]]
unmap_rnbd "$disk"
passed "reopening after a restart"

stop_server
chmod a+rw /dev/infiniband/*
(
  ulimit -l 8192
  setpriv --reuid=65534 --regid=65534 --clear-groups millrace serve mem:32M --protocols rnbd --fabric hardware \
    --listen $GUEST --listen $SECOND --allow 192.0.2.0/24 --state-dir /dev/shm/state \
    --run "millrace bench 'rnbd://$GUEST/mem?path=$SECOND' --rw randrw --verify --force --depth 128 --time 1s" >/lab/bench.log
)
grep -q 'on RDMA card' /lab/bench.log; grep -qx verified /lab/bench.log
passed "our two ends on two paths, unprivileged, with 8 MiB of locked memory"
