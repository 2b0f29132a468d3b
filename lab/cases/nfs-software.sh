# Linux's NFS client against our server, which runs natively: over siw to the software provider, and over TCP.
# packages: nfs-common git
source /lab/lib/nfs.sh
soft_rdma siw
make_export host share
start_server host share --no-root-squash
for scheme in nfs+rdma nfs; do
  check_linux_mount $scheme
done
check_restart nfs+rdma host share --no-root-squash
stop_server
