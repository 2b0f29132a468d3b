# Linux's NVMe host and target against ours, which runs natively: over siw to the software provider, and over TCP.
# packages: nvme-cli
source /lab/lib/nvme.sh
soft_rdma siw
on_host 'truncate -s 128M disk.img'
start_server host disk.img --protocols nvme
for transport in rdma tcp; do
  check_linux_host $transport $HOST /lab/disk.img
done
disk=$(new_disk $(printed nvme+tcp disk) --hdr-digest --data-digest)
fio_verify "$disk"
disconnect_nvme
passed "Linux's host with digests"
stop_server

truncate -s 64M /dev/shm/nvmet.img
for transport in rdma tcp; do
  serve_nvmet /dev/shm/nvmet.img $transport
  check_client host "nvme+$transport://$GUEST/lab"
  [[ $transport == rdma ]] || check_client host "nvme+tcp://$GUEST/$LAB_NQN/1?hdr_digest&data_digest"
  stop_nvmet
  passed "our host against nvmet over $transport"
done
