# Linux's SRP and iSER initiators and targets against ours, through the ibverbs provider on rxe.
# packages: open-iscsi sg3-utils
source /lab/lib/memlock.sh
source /lab/lib/scsi.sh
soft_rdma rxe
start_iscsid
truncate -s 128M /dev/shm/disk.img
start_server guest /dev/shm/disk.img --protocols nvme,srp,iscsi
for scheme in srp iser; do
  check_linux_initiator $scheme /dev/shm/disk.img
done
stop_server
check_locked_memory srp mem:16M mem
check_locked_memory iser mem:16M mem

truncate -s 64M /dev/shm/{srpt,isert}.img
expect_warning 'srpt_recv_done: .* callbacks suppressed' # it logs each receive that a disconnect flushes
half=$(serve_srpt /dev/shm/srpt.img)
check_client guest "srp://$GUEST/$half$half?fabric=hardware"
passed "our initiator against ib_srpt"
serve_isert /dev/shm/isert.img
check_client guest "iser://$GUEST/lab?fabric=hardware"
passed "our initiator against ib_isert"
