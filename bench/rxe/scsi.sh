# Linux's ib_srp and ib_iser drive our targets and Linux's, each on a file in RAM. Run it with lab/run.
source /lab/lib/scsi.sh
source /lab/lib/rates.sh
soft_rdma rxe
start_iscsid
for name in disk srpt isert; do head -c 16M /dev/zero | tr '\0' x >/dev/shm/$name.img; done
expect_warning 'MODE SENSE: unimplemented page' # Linux's target, about a page that Linux's disk driver asks for
half=$(serve_srpt /dev/shm/srpt.img)
serve_isert /dev/shm/isert.img
start_apart /dev/shm/disk.img --protocols srp,iscsi --port srp=5556 --port iscsi=3261

ours=$(log_in srp disk)
theirs=$(new_disk put /sys/class/infiniband_srp/*/add_target "id_ext=$half,ioc_guid=$half,dest=$GUEST:5555")
compare_rates rxe/srp "$ours" "$theirs"
log_out srp

ours=$(log_in iser disk)
node=(iscsiadm -m node -T "$LAB_IQN" -p $GUEST -I iser)
"${node[@]}" -o new >/dev/null
theirs=$(new_disk "${node[@]}" --login)
compare_rates rxe/iser "$ours" "$theirs"
log_out iser
stop_server
