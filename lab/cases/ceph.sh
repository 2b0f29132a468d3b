# Two gateways on one Ceph image, under Linux's NVMe multipath.
# packages: nvme-cli ceph-mon ceph-osd ceph-common
# tests: ./volume/rbd
source /lab/lib/nvme.sh
source /lab/lib/ceph.sh
soft_rdma siw
start_ceph
with_ceph 'rbd.test -cluster -test.v >rbd.log 2>&1' || { cat /lab/rbd.log >&2 && false; }
fails grep -e '--- SKIP' /lab/rbd.log
passed "the tests of volume/rbd"

expect_warning 'nvme[0-9]+: (starting error recovery|failed to (connect socket|send request)|receive failed|Failed reconnect|rdma connection establishment failed)'
expect_warning 'nvme[0-9]+: (I/O tag .* timeout|failed nvme_keep_alive_end_io|Connect (rejected|command failed)|failed to connect queue)|siw: '
expect_warning 'nvme[0-9]+: (rdma_connect_locked failed|Property (Get|Set) error|long keepalive RTT|Identify .* failed)|requeuing I/O'

live_paths() { (($(cat /sys/class/nvme/nvme*/state | grep -cx live) == $1)); }
writes_through() { awk '{ print $5 }' $(dirname $(grep -l "trsvcid=442$1" /sys/class/nvme/nvme*/address))/nvme*/stat; }
writes_rise() { (($(writes_through $1) > $2 + 50)); }
is_writing() { eventually writes_rise $1 "$(writes_through $1)"; }

# connect_both IMAGE: gateway 0 over TCP and gateway 1 over RDMA, as one disk under verified I/O.
connect_both() {
  local join="nvme connect -a $HOST -n nqn.2027-01.local.millrace:cluster:$1 --reconnect-delay 1 --keep-alive-tmo 3"
  start_gateway 0 rbd:rbd/$1; start_gateway 1 rbd:rbd/$1
  disk=$(new_disk $join -t tcp -s 4420)
  $join -t rdma -s 4421
  two_paths() { (($(compgen -G '/sys/class/nvme/nvme*/nvme*c*n1' | wc -l) == 2)); }
  eventually two_paths
  [[ $(ls /sys/block | grep -v 'c[0-9]*n') == "${disk#/dev/}" ]]
  rm -f /tmp/enough
  (ignore_resets; until [[ -e /tmp/enough ]]; do fio_verify "$disk" --bsrange=4k-32k --size=8M --randseed=$RANDOM --loops=2; done) &
  load=$!
}

finish() {
  touch /tmp/enough; wait $load
  dd if="$disk" of=/lab/$1.img bs=1M iflag=direct status=none
  disconnect_nvme
  with_ceph "rbd export --no-progress rbd/$1 - | cmp - $1.img"
  signal_gateway 0 TERM; signal_gateway 1 TERM
}

with_ceph 'rbd create --size 16M --image-feature layering rbd/active && rbd create --size 16M rbd/standby'
connect_both active
put /sys/class/nvme-subsystem/*/iopolicy round-robin
[[ $(nvme id-ns "$disk" | awk '$1 == "rescap" { print $3 }') == 0 ]]
fails nvme resv-register "$disk" --nrkey=1 --rrega=0 2>/dev/null
passed "two gateways are one disk, which offers no reservations"
for victim in 0 1; do
  is_writing $victim
  signal_gateway $victim KILL
  eventually live_paths 1
  is_writing $((1 - victim))
  start_gateway $victim rbd:rbd/active
  eventually live_paths 2
done
finish active
passed "kill -9 of either gateway, with both in use"

# With Ceph's default features one gateway holds the image's lock, and the next has it fenced.
fenced() { with_ceph 'ceph osd blocklist ls 2>/dev/null | wc -l'; }
before=$(fenced)
connect_both standby
is_writing 0
signal_gateway 0 KILL
is_writing 1
(($(fenced) == before + 1))
start_gateway 0 rbd:rbd/standby
eventually live_paths 2
sleep 2 # Linux chooses its path again
counts=("$(writes_through 0)" "$(writes_through 1)")
find_active() { for active in 0 1; do ! writes_rise $active "${counts[active]}" || return 0; done; false; }
eventually find_active
check_kernel_log # only a frozen gateway may leave a new connection unanswered for Linux's 10 s
expect_warning 'nvme_tcp: queue 0: failed to receive icresp, error -11$'
signal_gateway $active STOP
is_writing $((1 - active))
(($(fenced) == before + 2))
signal_gateway $active CONT
put /sys/class/nvme-subsystem/*/iopolicy round-robin
eventually grep -q blocklisted /lab/serve.log
is_writing $((1 - active))
sleep 2 # longer than the host waits to reconnect
live_paths 1
finish standby
passed "with exclusive-lock, a killed and a frozen gateway are fenced, and the host sees no error"
