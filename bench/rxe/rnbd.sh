# Linux's rnbd-client drives our server and Linux's, each on a file in RAM. Run it with lab/run.
source /lab/lib/rnbd.sh
source /lab/lib/rates.sh
soft_rdma rxe
for name in disk linux; do head -c 16M /dev/zero | tr '\0' x >/dev/shm/$name.img; done
serve_rnbd always_invalidate=N # its faster mode
start_apart /dev/shm/disk.img --protocols rnbd --port rnbd=1235
ours=$(new_disk eval "$(printed rnbd disk)")
theirs=$(map_rnbd sessname=linux path=ip:$GUEST device_path="$(losetup -f --show /dev/shm/linux.img)")
compare_rates rxe/rnbd "$ours" "$theirs"
unmap_rnbd "$ours"; unmap_rnbd "$theirs"
stop_server
