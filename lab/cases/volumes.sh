# What needs root to set up: block devices, mounted images and other users.
# packages: util-linux mount
# tests: ./volume/file
modprobe -a loop ext4 sd_mod
as_user() { setpriv --reuid="$1" --regid="$1" --clear-groups env HOME="/tmp/home$1" "${@:2}"; }
install -d -o 1000 /tmp/home1000; install -d -o 1001 /tmp/home1001; cd /tmp/home1000
refused() { fails "${@:2}" >/tmp/refusal 2>&1 && grep -E "$1" /tmp/refusal; }

as_user 1000 sh -ec 'mkfs.ext4 -q -d /usr/share/common-licenses in.img 48M >/dev/null; truncate -s 48M disk.img
  millrace serve disk.img --run "millrace cp --force in.img nvme+rdma://127.0.0.1/disk && millrace cp nvme+rdma://127.0.0.1/disk out.img" >/dev/null'
cmp in.img out.img; cmp in.img disk.img; e2fsck -fn out.img >/dev/null 2>&1
passed "an ext4 image goes in and out, byte for byte, as an ordinary user"

mkfifo -m 666 /tmp/until
as_user 1000 millrace serve mem:1M --run 'cat /tmp/until' >/tmp/serving 2>&1 &
eventually grep -q :// /tmp/serving
for url in $(grep -o '^[a-z+]*://[^ ]*' /tmp/serving); do
  millrace info "$url" >/dev/null; as_user 1000 millrace info "$url" >/dev/null
  refused 'check its --allow rules' as_user 1001 millrace info "$url" >/dev/null
done
echo >/tmp/until; wait $!
passed "by default, root and the serving user are admitted on every protocol, and another user is not"

mkdir /mnt/image; mount -o loop in.img /mnt/image
refused 'attached to /dev/loop0: unmount' millrace serve in.img
refused 'mounted or in use' millrace serve /dev/loop0
umount /mnt/image
passed "a mounted image and a mounted device are refused"

expect_warning 'not supported error, dev loop0.*WRITE_ZEROES' # tmpfs cannot, so the zeros are written
expect_warning 'scsi_debug: trim poll_queues|Power-on or device reset'
device=$(losetup -f --show --sector-size 4096 disk.img)
file.test -test.run Conformance -device "$device"
millrace serve "d=$device" --run 'millrace info nvme+rdma://127.0.0.1/d &&
  millrace bench nvme+rdma://127.0.0.1/d --rw randrw --verify --force --time 500ms' >/tmp/out
grep -q 'block size *4096 (physical 4096)' /tmp/out
refused 'choose a power of two from 4096' millrace serve "$device" --block-size 512
device=$(new_disk modprobe scsi_debug physblk_exp=3 dev_size_mb=8 lbpu=1 lbpws=1)
file.test -test.run Conformance -device "$device"
millrace serve "d=$device" --run 'millrace info nvme+tcp://127.0.0.1/d' | grep 'block size *512 (physical 4096)'
passed "4Kn and 512e devices pass the conformance suite, and pass on their geometry"

sysctl -q kernel.io_uring_disabled=2
millrace serve out.img --run 'millrace bench nvme+rdma://127.0.0.1/out --rw randrw --verify --force --time 500ms' >/tmp/out 2>&1
grep -q verified /tmp/out; grep -q 'through worker threads' /tmp/out
passed "files are served where io_uring is forbidden"
