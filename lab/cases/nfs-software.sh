# Linux's NFS client against our server: over siw to the software provider and over TCP, where it runs natively,
# and then as an ordinary user in the guest.
# packages: nfs-common git
source /lab/lib/nfs.sh
soft_rdma siw
make_export host share
start_server host share --no-root-squash
for scheme in nfs+rdma nfs; do
  check_linux_mount $scheme
  check_restart $scheme host share --no-root-squash
done
stop_server

as_user() { setpriv --reuid=1000 --regid=1000 --clear-groups env HOME=/run/user "$@"; }
mkdir -p /run/user/small; mount -t tmpfs -o size=4M,mode=755 small /run/user/small; chown -R 1000:1000 /run/user
cd /run/user
as_user millrace serve small --run 'millrace cp /run/source/container nfs+rdma://127.0.0.1/small' >/dev/null
diff -r /run/source/container small/container
: >/lab/serve.out
setpriv --reuid=1000 --regid=1000 --clear-groups millrace serve small --state-dir state >>/lab/serve.out 2>/lab/user.log &
server=$!
eventually printed nfs small >/dev/null
mount_printed nfs small
as_user sh -c 'umask 377 && echo secret >/mnt/read-only && cp -p /lab/source.tar /mnt/'
[[ $(<small/read-only) == secret && $(stat -c %a small/read-only) == 400 ]]
cmp /lab/source.tar small/source.tar
fails cat /mnt/read-only 2>/dev/null
fails touch /mnt/by-root 2>/dev/null
passed "an ordinary user serves, and root is squashed"

head -c 5M /dev/urandom >large
fails as_user dd if=large of=/mnt/large bs=1M conv=fsync 2>/lab/refusal
grep -q 'No space left' /lab/refusal
as_user rm /mnt/large
fails as_user millrace cp large nfs://127.0.0.1/small 2>/lab/refusal
grep -q 'no space left' /lab/refusal
[[ $(ls -A small | xargs) == 'container read-only source.tar' ]]
umount /mnt; kill $server; wait $server
passed "a full disk is an error"
