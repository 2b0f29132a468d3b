# Linux's NFS client drives our server and nfsd over RDMA, each on a file in RAM. Run it with lab/run.
source /lab/lib/nfs.sh
source /lab/lib/rates.sh
soft_rdma rxe
for name in share nfsd; do mkdir /dev/shm/$name && head -c 16M /dev/zero | tr '\0' x >/dev/shm/$name/file; done
serve_nfsd /dev/shm/nfsd
start_apart /dev/shm/share --no-root-squash --port nfs=3049 --port nfs+rdma=30049
mount_printed nfs+rdma share
mount -t nfs -o vers=3,proto=rdma,port=20049,nolock,noacl $GUEST:/dev/shm/nfsd /media
compare_rates rxe/nfs /mnt/file /media/file
umount /mnt /media
stop_server
