# Linux's SCSI initiators and targets.
LAB_IQN=iqn.2027-01.example:lab

mkdir -p /etc/target # Linux's target warns without it

start_iscsid() {
  modprobe -a sd_mod ib_iser iscsi_tcp
  echo InitiatorName=iqn.2027-01.example:guest >/etc/iscsi/initiatorname.iscsi
  mkdir -p /run/lock; iscsid
}

# log_in SCHEME NAME: pastes the line that serve printed into a shell, and prints the new disk.
log_in() {
  modprobe sd_mod
  new_disk bash -c "{ $(printed "$1" "$2"); } >/dev/null"
}

# log_out SCHEME
log_out() {
  local entry
  if [[ $1 == srp ]]; then
    for entry in /sys/class/srp_remote_ports/*; do put "$entry/delete" 1; done
  else
    iscsiadm -m node --logoutall=all >/dev/null; iscsiadm -m node -o delete
  fi
  eventually fails compgen -G '/sys/block/sd*' &>/dev/null
}

# check_linux_initiator SCHEME FILE: everything that Linux does with our volume "disk", which is FILE.
check_linux_initiator() {
  local disk address=$GUEST
  disk=$(log_in "$1" disk)
  [[ $server_side == guest ]] || address=$HOST
  check_file_system "$disk"
  (($(du -m "$2" | cut -f1) < 14)) # fstrim has freed fio's 16 MiB
  fio_verify "$disk" --bsrange=512-2M --size=6M
  blkdiscard -fz -o 4096 -l 1M "$disk" 2>/dev/null
  cmp -i 4096:0 -n 1M "$disk" /dev/zero
  passed "a file system, fio, fstrim and zeroing over $1"

  sg_persist -no --register --param-sark=0x1122 "$disk"
  sg_persist -no --reserve --param-rk=0x1122 --prout-type=1 "$disk"
  sg_persist -ni --read-full-status "$disk" >/lab/report
  grep -q 'Key=0x1122' /lab/report; grep -q 'Write Exclusive' /lab/report
  fails on "$server_side" "millrace bench nvme+tcp://$address/disk --rw write --force --time 10ms" >/lab/refusal 2>&1
  grep -q 'another host holds a reservation' /lab/refusal
  sg_persist -no --release --param-rk=0x1122 --prout-type=1 "$disk"
  sg_persist -no --register --param-rk=0x1122 "$disk"
  passed "a reservation over $1, which holds against NVMe"

  expect_warning 'Power-on or device reset occurred|SRP reset_device called'
  sg_reset --device --no-esc "$disk"
  dd if="$disk" of=/dev/null bs=64k count=4 iflag=direct status=none
  log_out "$1"
  passed "reset and logout over $1"
}

lio_lun() { # NAME FILE GROUP: a file as LUN 0 of a portal group
  local core=/sys/kernel/config/target/core/fileio_0/$1
  mkdir -p "$core" "$3/lun/lun_0"
  put "$core/control" "fd_dev_name=$2,fd_dev_size=$(stat -c%s "$2"),fd_buffered_io=1"
  put "$core/enable" 1
  ln -s "$core" "$3/lun/lun_0/disk"
}

# serve_isert FILE: Linux's target, for iSER and iSCSI.
serve_isert() {
  modprobe -a target_core_file ib_isert
  local group=/sys/kernel/config/target/iscsi/$LAB_IQN/tpgt_1
  lio_lun iser "$1" "$group"
  mkdir "$group/np/$GUEST:3260"; put "$group/np/$GUEST:3260/iser" 1
  put "$group/attrib/authentication" 0; put "$group/attrib/generate_node_acls" 1
  put "$group/attrib/demo_mode_write_protect" 0; put "$group/enable" 1
}

# serve_srpt FILE: prints half of the target port's id, whose halves are equal.
serve_srpt() {
  modprobe -a target_core_file ib_srpt
  local root=/sys/kernel/config/target/srpt port
  mkdir -p $root; put $root/discovery_auth/rdma_cm_port 5555
  port=$(cut -d: -f5- /sys/class/infiniband/*/ports/1/gids/0) # by GUID, so that an ACL can be an address
  local group=$root/$port/$port
  lio_lun srp "$1" "$group"
  mkdir -p "$group/acls/$GUEST/lun_0"; ln -s "$group/lun/lun_0" "$group/acls/$GUEST/lun_0/disk"
  put "$group/enable" 1
  sed 's/^0x//' /sys/module/ib_srpt/parameters/srpt_service_guid
}
