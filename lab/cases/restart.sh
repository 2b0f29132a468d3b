# A restart under Linux's verified I/O is a pause, also when a volume's storage comes back late.
# packages: nvme-cli open-iscsi sg3-utils
source /lab/lib/load.sh
source /lab/lib/nvme.sh
source /lab/lib/scsi.sh
soft_rdma siw
start_iscsid
# configure NAME...
configure() { { echo 'protocols = ["nvme", "iscsi"]' && printf '[[volume]]\nsource = "%s.img"\n' "$@"; } >/lab/millrace.toml; }
on_host 'truncate -s 64M a.img b.img c.img spare.img'
configure a b c spare
start_server host --config millrace.toml
disks=(
  "$(new_disk $(printed nvme+rdma a) --reconnect-delay 1)"
  "$(new_disk $(printed nvme+tcp b) --reconnect-delay 1)"
  "$(log_in iscsi c)"
)
identities() { cat /sys/block/nvme?n?/wwid /sys/block/sd?/device/wwid; }
before=$(identities)
expect_warning "nvme_ns_head_submit_bio: [0-9]+ callbacks suppressed" # the rate limit of "no usable path"
expect_warning 'nvme nvme[0-9]+: |nvme[0-9cn]+: (no usable path|.*Host Aborted Command)|I/O error, dev nvme[0-9]+c[0-9]+n|connection[0-9:]+ |siw: '

ignore_resets; start_load "${disks[@]}"; trap - PIPE
stop_server
configure spare c b a
start_server host --config millrace.toml
await_load
passed "I/O goes on after SIGTERM and a reordered file, on NVMe over RDMA and TCP, and on iSCSI"

stop_server KILL
on_host 'mkdir -p away && mv a.img b.img c.img away/'
start_server host --config millrace.toml
for refusal in 'subsystem=.*:a .*busy' 'subsystem=.*:b .*busy' 'storage is missing'; do eventually grep -q "$refusal" /lab/serve.log; done
on_host 'mv away/* .'
await_load
passed "and after kill -9, with storage that is missing when the hosts come back"

stop_load
[[ $(identities) == "$before" ]]
passed "fio saw no error, and no identifier changed"
disconnect_nvme
log_out iscsi
stop_server
