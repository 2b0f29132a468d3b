# The frame of every case, in the guest. A case stops at its first failing command, and passes only if it
# reaches its end, has passed a check, and the kernel has logged no warning that it did not expect.
# Never chain checks with &&: the shell ignores the failure of all but the last.
set -Eeuo pipefail
shopt -s inherit_errexit
trap 'echo "FAILED: ${BASH_SOURCE[0]}:$LINENO: $BASH_COMMAND" >&2' ERR
HOST=192.0.2.1 GUEST=192.0.2.2
cp /lab/bin/* /usr/local/bin/ # the shared folder is uncached, and slow to run from
checks=0 expected_warnings=()

passed() { checks=$((checks + 1)) && echo "ok: $*"; }
put() { printf %s "$2" >"$1"; }

# fails COMMAND...: succeeds only if the command does not.
fails() { if "$@"; then echo "unexpected success: $*" >&2 && return 1; fi; }

# eventually COMMAND...: waits up to 30 s for the command to succeed.
eventually() {
  local deadline=$((SECONDS + 30))
  until "$@"; do ((SECONDS < deadline)) && sleep 0.2 || return 1; done
}

# on_host 'SHELL COMMAND': runs it natively, in the folder that is /lab here, with millrace on its PATH.
on_host() {
  echo "$*" >/lab/draft && mv /lab/draft /lab/request
  until [[ -e /lab/reply ]]; do sleep 0.05; done
  local status=$(</lab/reply)
  rm /lab/reply && cat /lab/output
  return "$status"
}

# on host|guest 'SHELL COMMAND'
on() { if [[ $1 == host ]]; then on_host "${*:2}"; else (cd /lab && bash -c "${*:2}"); fi; }

# start_server host|guest ARGUMENTS...: runs millrace serve on that side's address, for both sides.
start_server() {
  server_side=$1
  local address=$HOST state=state
  [[ $1 == host ]] || address=$GUEST state=/tmp/state # the shared folder cannot hold a socket
  : >/lab/serve.out
  on "$1" "(millrace serve --listen $address --allow 192.0.2.0/24 --state-dir $state ${*:2} >>serve.out 2>>serve.log &
    echo \$! >serve.pid; wait \$!; echo \$? >serve.status) >/dev/null 2>&1 & rm -f serve.status"
  eventually grep -q :// /lab/serve.out || { cat /lab/serve.log >&2 && return 1; }
  sleep 0.2
}

# stop_server [SIGNAL]: after the default, TERM, the server must exit cleanly.
stop_server() {
  on "$server_side" "kill -${1:-TERM} $(</lab/serve.pid)"
  eventually test -s /lab/serve.status
  [[ ${1:-} || $(</lab/serve.status) == 0 ]]
}

# printed SCHEME NAME: the line that serve printed for a Linux host.
printed() { grep -A1 -m1 "^${1/+/[+]}://[^/]*/$2[ ?]" /lab/serve.out | sed -n 's/^    //p' | grep .; }

# soft_rdma rxe|siw: makes that the guest's only RDMA device.
soft_rdma() {
  local old
  for old in $(ls /sys/class/infiniband 2>/dev/null); do rdma link delete "$old"; done
  if [[ $1 == rxe ]]; then modprobe rdma_rxe; else modprobe siw; fi
  # Linux's initiators fail on siw when they happen to draw the port of a connection that lingers.
  put /proc/sys/net/ipv4/tcp_max_tw_buckets 0
  rdma link add "${1}0" type "$1" netdev eth0
}

# new_disk COMMAND...: runs it, and prints the disk that was not there before.
new_disk() {
  local before=$(ls /sys/block) disk
  "$@" >&2
  appeared() { disk=$(ls /sys/block | grep -vxF "${before:-none}" | grep -v -m1 'c[0-9]*n') && [[ -b /dev/$disk ]]; }
  eventually appeared
  echo "/dev/$disk"
}

# fio_verify FILE [OPTION...]: random writes of mixed sizes, read back and compared.
fio_verify() {
  fio --name=verify --filename="$1" --direct=1 --ioengine=libaio --rw=randwrite --bsrange=4k-256k --size=16M \
    --iodepth=16 --verify=crc32c --verify_fatal=1 --verify_state_save=0 --eta=never --output=/lab/fio.log "${@:2}"
}

# check_file_system DISK: makes ext4, verifies I/O under it, trims it, and checks it after a remount.
check_file_system() {
  modprobe ext4; mkdir -p /mnt/disk
  mkfs.ext4 -qF "$1"; mount "$1" /mnt/disk
  fio_verify /mnt/disk/fio
  cp -r /usr/share/common-licenses /mnt/disk/
  rm /mnt/disk/fio; sync; fstrim /mnt/disk
  umount /mnt/disk; blockdev --flushbufs "$1"; e2fsck -fn "$1" >/dev/null 2>&1
  mount "$1" /mnt/disk; diff -r /usr/share/common-licenses /mnt/disk/common-licenses; umount /mnt/disk
}

# check_client host|guest URL: our initiator does verified I/O of small and large sizes, polled and not.
check_client() {
  local job
  for job in '--bs 4k' '--bs 64k --depth 8' '--bs 4k --poll-queues 1'; do
    on "$1" "millrace bench '$2' --rw randrw --verify --force --time 1s $job" >/lab/bench.log || { cat /lab/bench.log >&2 && return 1; }
  done
}

# expect_warning REGEX: allows the kernel warnings that a case provokes on purpose.
expect_warning() { expected_warnings+=(-e "$1"); }

check_kernel_log() {
  dmesg --level=emerg,alert,crit,err,warn --notime >/lab/warnings.log
  if grep -vE -e 'taints kernel' -e 'module verification failed' -e 'clocksource|hrtimer: interrupt took' \
    "${expected_warnings[@]}" /lab/warnings.log >/lab/unexpected.log; then
    cat /lab/unexpected.log
    echo "FAILED: the kernel warned" >&2 && return 1
  fi
}

dmesg --clear
source /lab/case.sh
check_kernel_log
((checks > 0))
