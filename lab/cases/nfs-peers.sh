# Our NFS client against Linux's nfsd and NFS-Ganesha, and libnfs's tools against our server.
# packages: nfs-kernel-server rpcbind nfs-ganesha nfs-ganesha-vfs libnfs-utils
source /lab/lib/nfs.sh
make_source

mkdir /dev/shm/nfsd
soft_rdma siw
serve_nfsd /dev/shm/nfsd
on_host "millrace info nfs://$GUEST" | grep /dev/shm/nfsd >/dev/null
for scheme in nfs+rdma nfs; do
  check_nfs_client host "$scheme://$GUEST/dev/shm/nfsd"
done
passed "our client against nfsd over siw and TCP"
rpc.nfsd 0
soft_rdma rxe
rpc.nfsd -N 4 --rdma=20049 4
millrace info "nfs+rdma://$GUEST/dev/shm/nfsd" | grep 'fabric *hardware' >/dev/null
check_nfs_client guest "nfs+rdma://$GUEST/dev/shm/nfsd"
passed "our client against nfsd over rxe"

on_host 'cat >ganesha.conf <<END
NFS_CORE_PARAM { Protocols = 3; NFS_Port = 3049; MNT_Port = 3050; Enable_NLM = false; Enable_RQUOTA = false; Enable_UDP = false; }
NFSV4 { Graceless = true; RecoveryRoot = $PWD/recovery; }
EXPORT { Export_Id = 1; Path = /dev/shm; Protocols = 3; Access_Type = RW; Squash = None; SecType = sys; FSAL { Name = VFS; } }
END
unshare --mount sh -c "mount -t tmpfs run /run && mount -t tmpfs shm /dev/shm && mkdir /run/rpcbind && rpcbind &&
  exec ganesha.nfsd -F -f $PWD/ganesha.conf -L $PWD/ganesha.log -p $PWD/ganesha.pid" >/dev/null 2>&1 &'
eventually on_host "millrace info 'nfs://$HOST:3049/dev/shm?mountport=3050' >/dev/null 2>&1"
check_nfs_client host "nfs://$HOST:3049/dev/shm?mountport=3050"
passed "our client against Ganesha"

on_host 'mkdir -p share/sub'
start_server host share --no-root-squash
ports='?nfsport=2049&mountport=2049'
on_host "nfs-cp source.tar 'nfs://$HOST/share/sub/copy$ports' >/dev/null && cmp source.tar share/sub/copy &&
  nfs-cat 'nfs://$HOST/share/sub/copy$ports' | cmp - source.tar && nfs-ls -R 'nfs://$HOST/share$ports' | grep sub/copy >/dev/null"
stop_server
passed "libnfs's tools against our server"
