# Our iSCSI target under libiscsi's conformance suite, qemu-img, and open-iscsi with mutual CHAP and digests;
# and our initiator against tgt.
# packages: open-iscsi libiscsi-bin tgt qemu-utils qemu-block-extra
source /lab/lib/scsi.sh
export MILLRACE_CHAP_USER=host MILLRACE_CHAP_SECRET=the-secret-of-the-host
export MILLRACE_MUTUAL_CHAP_USER=server MILLRACE_MUTUAL_CHAP_SECRET=the-secret-of-the-server
env | grep ^MILLRACE_.*CHAP >/lab/secrets
cat >/lab/config.toml <<END
[[volume]]
source = "suite.img"
[[volume]]
source = "image.img"
[[volume]]
source = "secret.img"
[volume.secrets]
chap_user = "$MILLRACE_CHAP_USER"
chap_secret = "$MILLRACE_CHAP_SECRET"
mutual_chap_user = "$MILLRACE_MUTUAL_CHAP_USER"
mutual_chap_secret = "$MILLRACE_MUTUAL_CHAP_SECRET"
END
chmod 600 /lab/config.toml
on_host 'truncate -s 128M suite.img && truncate -s 32M image.img secret.img tgt.img'
start_server host --config config.toml --name lab --protocols iscsi
url=iscsi://$HOST/iqn.2027-01.local.millrace:lab
# The suite mostly sleeps, so it runs beside the rest.
on_host "(lib/scsi-conformance.sh $url:suite/0 >verdicts.part; mv verdicts.part verdicts) &>/dev/null &"

on_host "head -c 32M /dev/urandom >in.raw && fallocate -p -o 4M -l 8M in.raw && qemu-img convert -O qcow2 in.raw in.qcow2 &&
  qemu-img convert -n -O raw in.qcow2 $url:image/0 && cmp in.raw image.img &&
  qemu-img convert -f raw -O raw $url:image/0 out.raw && cmp in.raw out.raw"
passed "qemu-img converts to and from iscsi://"

soft_rdma siw
sed -i 's/^#* *\(node.conn\[0\].iscsi.HeaderDigest\) =.*/\1 = CRC32C/' /etc/iscsi/iscsid.conf
start_iscsid
disk=$(log_in iscsi secret)
grep -qx 1 /sys/class/iscsi_connection/*/header_digest
fio_verify "$disk" --size=4M
log_out iscsi
MILLRACE_MUTUAL_CHAP_SECRET=some-other-secret fails bash -c "$(printed iscsi secret)" &>/dev/null
iscsiadm -m node -o delete
fails grep -q secret-of /lab/serve.out /lab/serve.log
passed "open-iscsi with mutual CHAP and header digests"

tgtadm="TGT_IPC_SOCKET=tgt.socket tgtadm --lld iscsi"
on_host "TGT_IPC_SOCKET=tgt.socket tgtd -f --iscsi portal=$HOST:3261 &>tgt.log &"
eventually on_host "$tgtadm --mode target --op new --tid 1 --targetname $LAB_IQN" >/dev/null
on_host "set -e
  $tgtadm --mode logicalunit --op new --tid 1 --lun 1 --backing-store \$PWD/tgt.img
  $tgtadm --mode target --op bind --tid 1 --initiator-address $HOST"
check_client host "iscsi://$HOST:3261/lab"
on_host "set -e
  for key in HeaderDigest DataDigest; do $tgtadm --mode target --op update --tid 1 --name \$key --value CRC32C; done
  $tgtadm --mode account --op new --user $MILLRACE_CHAP_USER --password $MILLRACE_CHAP_SECRET
  $tgtadm --mode account --op new --user $MILLRACE_MUTUAL_CHAP_USER --password $MILLRACE_MUTUAL_CHAP_SECRET
  $tgtadm --mode account --op bind --tid 1 --user $MILLRACE_CHAP_USER
  $tgtadm --mode account --op bind --tid 1 --user $MILLRACE_MUTUAL_CHAP_USER --outgoing
  millrace cp --force in.raw 'iscsi://$HOST:3261/$LAB_IQN/1?header_digest&data_digest&secrets_file=secrets' && cmp in.raw tgt.img"
passed "our initiator against tgt, also with mutual CHAP and both digests"

until [[ -e /lab/verdicts ]]; do sleep 0.5; done # each of its suites has a time limit
fails grep ^failed /lab/verdicts
(($(grep -c ^passed /lab/verdicts) >= 185))
passed "libiscsi's suite:" $(cut -d' ' -f1 /lab/verdicts | sort | uniq -c)
stop_server
