# Linux's NFS client against our server on the ibverbs provider, in the guest, over rxe.
# packages: nfs-common git
source /lab/lib/memlock.sh
source /lab/lib/nfs.sh
soft_rdma rxe
make_export guest /dev/shm/share
start_server guest /dev/shm/share --no-root-squash
check_linux_mount nfs+rdma
check_restart nfs+rdma guest /dev/shm/share --no-root-squash
stop_server
mkdir /dev/shm/own; truncate -s 16M /dev/shm/own/file; chown -R 65534 /dev/shm/own
check_locked_memory nfs+rdma /dev/shm/own own/file
