# Linux's nvme-rdma drives our target and nvmet, each on a file in RAM. Run it with lab/run.
source /lab/lib/nvme.sh
source /lab/lib/rates.sh
soft_rdma rxe
for name in disk nvmet; do head -c 16M /dev/zero | tr '\0' x >/dev/shm/$name.img; done
serve_nvmet /dev/shm/nvmet.img rdma
start_apart /dev/shm/disk.img --protocols nvme --port nvme=4421
ours=$(new_disk $(printed nvme+rdma disk))
theirs=$(new_disk nvme connect -t rdma -a $GUEST -s 4420 -n "$LAB_NQN")
compare_rates rxe/nvme "$ours" "$theirs"
disconnect_nvme
stop_server
