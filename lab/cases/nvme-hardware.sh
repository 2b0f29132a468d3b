# Linux's NVMe host and target against ours on the ibverbs provider, in the guest: over rxe (RoCE), and over
# siw standing in for an iWARP card.
# packages: nvme-cli
source /lab/lib/nvme.sh
truncate -s 64M /dev/shm/nvmet.img
truncate -s 128M /dev/shm/disk.img

soft_rdma rxe
start_server guest /dev/shm/disk.img --protocols nvme
grep -q 'on RDMA card, and software' /lab/serve.out
check_linux_host rdma $GUEST /dev/shm/disk.img
stop_server

for device in rxe siw; do
  soft_rdma $device
  serve_nvmet /dev/shm/nvmet.img rdma
  millrace info "nvme+rdma://$GUEST/lab" | grep 'fabric *hardware' >/dev/null
  check_client guest "nvme+rdma://$GUEST/lab"
  stop_nvmet
  passed "our host against nvmet over $device"
done

serve_nvmet /dev/shm/nvmet.img rdma
ports=$(</proc/sys/net/ipv4/ip_local_port_range)
put /proc/sys/net/ipv4/ip_local_port_range '40000 40039'
for _ in {1..20}; do exec {held}<>/dev/tcp/$GUEST/4420; holders+=("$held"); done
millrace info "nvme+rdma://$GUEST/lab?nr_io_queues=4" >/dev/null
for held in "${holders[@]}"; do exec {held}>&-; done
put /proc/sys/net/ipv4/ip_local_port_range "$ports"
stop_nvmet
passed "our host on an iWARP card, while TCP has half of the ports"

start_server guest /dev/shm/disk.img --protocols nvme --fabric hardware
disk=$(new_disk $(printed nvme+rdma disk))
fio_verify "$disk" --size=4M
disconnect_nvme
check_client host "nvme+rdma://$GUEST/disk"
stop_server
passed "our target on an iWARP card, for Linux's host and for our software one"

soft_rdma rxe
as_user() { (ulimit -l "$1" && cd /tmp && setpriv --reuid=65534 --regid=65534 --clear-groups env HOME=/tmp "${@:2}"); }
chmod 666 /dev/infiniband/*
demonstration=(millrace serve mem:64M --protocols nvme --listen $GUEST --allow $GUEST --fabric hardware --run
  "millrace bench nvme+rdma://$GUEST/mem --rw randwrite --bs 1M --depth 16 --verify --force --time 1s")
as_user 16384 "${demonstration[@]}" >/dev/null
expect_warning "rxe_reg_user_mr: returned err = -12"
fails as_user 256 "${demonstration[@]}" >/lab/refusal 2>&1
grep -q 'more locked memory, and the limit is 256 KiB.*ulimit -l' /lab/refusal
passed "an ordinary user: both ends fit in 8 MiB of locked memory each, and a tiny limit is named"
