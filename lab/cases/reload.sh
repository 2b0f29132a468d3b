# Reloads under Linux's verified I/O: a volume and a namespace are added, one grows, a host is revoked.
# packages: nvme-cli open-iscsi sg3-utils
source /lab/lib/load.sh
source /lab/lib/nvme.sh
source /lab/lib/scsi.sh
soft_rdma siw
start_iscsid
STAYS=nqn.2027-01.example:stays LEAVES=nqn.2027-01.example:leaves
# configure ALLOWED_NAMES [MORE]
configure() {
  cat >/lab/millrace.toml <<END
protocols = ["nvme", "iscsi"]
[[volume]]
source = "disk.img"
[[volume]]
source = "guarded.img"
allow = ["$GUEST", $1]
${2:-}
END
}
reload() { on_host 'millrace reload --state-dir state'; }
has_size() { [[ $(blockdev --getsize64 "$1") == $(($2 << 20)) ]]; }

on_host 'truncate -s 64M disk.img guarded.img new.img second.img'
configure "'$STAYS', '$LEAVES'"
start_server host --config millrace.toml
nvme=$(new_disk $(printed nvme+rdma disk))
scsi=$(log_in iscsi disk)
guarded=$(new_disk $(printed nvme+tcp guarded) --hostnqn $STAYS --hostid 00000000-0000-4000-8000-000000000001)
line=$(printed nvme+tcp guarded) # nvme-cli would not connect a second host
put /dev/nvme-fabrics "transport=tcp,traddr=$HOST,trsvcid=4420,nqn=${line##* },hostnqn=$LEAVES,hostid=00000000-0000-4000-8000-000000000002,reconnect_delay=1"
sessions() { on_host 'millrace status --json --state-dir state' | grep -A1 --no-group-separator '"session"' | tr -d ' \n' | sed 's/"session"/\n&/g'; }
others=$(sessions | grep session | grep -v $LEAVES)
[[ $(wc -l <<<"$others") == 3 ]]

start_load "$nvme" "$scsi@8M" "$guarded"

configure "'$STAYS', '$LEAVES', 'nonsense'"
fails reload >/lab/refusal
grep -q 'millrace.toml:6: cannot allow "nonsense"' /lab/refusal
passed "a bad file is refused with its line"

more=$'[[volume.disk]]\nlun = 4\nsource = "second.img"\n[[volume]]\nsource = "new.img"'
configure "'$STAYS', '$LEAVES'" "$more"
second=$(new_disk eval 'reload >>/lab/serve.out')
[[ $(<"/sys/block/${second#/dev/}/nsid") == 5 ]]
added=$(new_disk $(printed nvme+tcp new))
dd if=/lab/guest.sh of="$added" conv=fsync status=none
cmp -n "$(stat -c%s /lab/guest.sh)" /lab/guest.sh /lab/new.img
passed "a reload adds a volume, and a namespace that Linux finds by itself"

on_host 'truncate -s 96M disk.img'
expect_warning 'Capacity data has changed'
reload | grep 'disk: grown' >/dev/null
eventually has_size "$nvme" 96
# Linux reports the unit attention, and leaves the rescan to udev or the operator.
reported() { dmesg | grep 'Capacity data has changed' >/dev/null; }
eventually reported
put "/sys/block/${scsi#/dev/}/device/rescan" 1
has_size "$scsi" 96
dd if=/lab/guest.sh of="$scsi" bs=1M seek=90 conv=fsync status=none
cmp -i 0:90M -n "$(stat -c%s /lab/guest.sh)" /lab/guest.sh "$nvme"
passed "Linux sees the new size on NVMe and SCSI"

expect_warning 'nvme nvme[0-9]+: '
connections() { echo "ss -Htn state established sport = 4420 | wc -l"; }
before=$(on_host "$(connections)")
queues=$(<"$(dirname "$(grep -l $LEAVES /sys/class/nvme/*/hostnqn)")/queue_count")
configure "'$STAYS'" "$more"
after=$(on_host "millrace reload --state-dir state >/dev/null && $(connections)")
((after == before - queues))
eventually fails grep -qs $LEAVES /sys/class/nvme/*/hostnqn 2>/dev/null
passed "a revoked host's $queues connections are gone when reload returns, and it stays out"

stop_load
[[ -z $(comm -23 <(sort <<<"$others") <(sessions | sort)) ]]
passed "the others kept their sessions, and saw no error"
disconnect_nvme
log_out iscsi
stop_server
