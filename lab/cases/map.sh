# millrace map: local block devices through ublk, from a server that runs natively.

# start_map ARGUMENTS...: sets disk.
start_map() {
  : >/lab/map.out
  millrace map "$@" >/lab/map.out 2>>/lab/map.log &
  mapper=$!
  eventually grep -q /dev/ /lab/map.out || { cat /lab/map.log >&2; return 1; }
  disk=$(</lab/map.out)
}

stop_map() {
  kill $mapper; wait $mapper
  [[ ! -e $disk ]]
  eventually test ! -e "${disk/ublkb/ublkc}"
}

on_host 'truncate -s 128M disk.img && mkdir -p folder && truncate -s 16777300 folder/odd.img'
start_server host disk.img
fails millrace map "rnbd://$HOST/disk" 2>/lab/refusal
grep -q 'modprobe ublk_drv' /lab/refusal
passed "without the driver it says what to load"

modprobe ublk_drv
start_map "rnbd://$HOST/disk"
check_file_system "$disk"
(($(du -m /lab/disk.img | cut -f1) < 14)) # fstrim has freed fio's 16 MiB
blkdiscard -fz -o 4096 -l 1M "$disk" 2>/dev/null
cmp -i 4096:0 -n 1M /lab/disk.img /dev/zero
[[ $(<"/sys/block/${disk#/dev/}/queue/fua") == 1 ]]
passed "a file system, fio, fstrim and zeroing"

fio_verify "$disk" --size=8M --bsrange=4k-32k --verify_backlog=64 --time_based --runtime=6 &
writer=$!
sleep 3
stop_server KILL
start_server host disk.img
wait $writer
grep -q 'path connected' /lab/map.log
passed "a server restart under verified writes"

mkfs.ext4 -qF "$disk"; mount "$disk" /mnt/disk
cp -r /usr/share/common-licenses /mnt/disk/
expect_warning 'ublkb[0-9]'; expect_warning 'JBD2|Aborting journal'
stop_map
umount /mnt/disk
start_map "sessname=lab path=ip:$GUEST,ip:$HOST device_path=disk dest_port=1234 nr_poll_queues=1"
mount "$disk" /mnt/disk; diff -r /usr/share/common-licenses /mnt/disk/common-licenses; umount /mnt/disk
fio_verify "$disk" --size=4M
stop_map
passed "stopping under a mount loses nothing; Linux's map string, with a poll queue"

start_map "rnbd://$HOST/disk?access_mode=ro"
[[ $(blockdev --getro "$disk") == 1 ]]
cmp -n 1M "$disk" /lab/disk.img
stop_map
passed "read-only"

for url in $(grep -oE '^[a-z+]+://[^ ]+' /lab/serve.out | grep -v ^rnbd); do
  start_map "$url"
  fio_verify "$disk" --size=4M --fsync=16
  stop_map
  passed "$url"
done
stop_server

start_server host folder --no-root-squash
start_map "nfs://$HOST/folder/odd.img"
(($(blockdev --getsize64 "$disk") == 16 << 20))
fio_verify "$disk" --size=4M --fsync=16
cmp -n 4M "$disk" /lab/folder/odd.img
passed "a file on NFS, which ends in a part of a block"

kill -KILL $mapper
eventually test ! -e "$disk"
passed "the disk goes with a process that is killed"
stop_server
