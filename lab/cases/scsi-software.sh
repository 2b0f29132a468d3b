# Linux's SRP, iSER and iSCSI initiators against our targets, which run natively: over siw to the software
# provider, and over TCP.
# packages: open-iscsi sg3-utils
source /lab/lib/scsi.sh
soft_rdma siw
start_iscsid
on_host 'truncate -s 128M disk.img'
start_server host disk.img --protocols nvme,srp,iscsi
iscsiadm -m discovery -t sendtargets -p $HOST -o nonpersistent | grep -q "^$HOST:3260,1 iqn.*:disk$"
for scheme in srp iser iscsi; do
  check_linux_initiator $scheme /lab/disk.img
done
stop_server
