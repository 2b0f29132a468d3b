# Linux's NVMe host and target.
LAB_NQN=nqn.2027-01.example:lab
modprobe -a nvme-rdma nvme-tcp nvmet-rdma nvmet-tcp

# serve_nvmet FILE rdma|tcp
serve_nvmet() {
  local s=/sys/kernel/config/nvmet/subsystems/$LAB_NQN p=/sys/kernel/config/nvmet/ports/1
  mkdir -p "$s/namespaces/1" $p
  put "$s/attr_allow_any_host" 1
  put "$s/namespaces/1/device_path" "$1"
  put "$s/namespaces/1/buffered_io" 1
  put "$s/namespaces/1/enable" 1
  put $p/addr_adrfam ipv4; put $p/addr_trtype "$2"; put $p/addr_traddr $GUEST; put $p/addr_trsvcid 4420
  ln -s "$s" $p/subsystems/
}

stop_nvmet() {
  local root=/sys/kernel/config/nvmet
  rm $root/ports/1/subsystems/*
  rmdir $root/ports/1 "$root/subsystems/$LAB_NQN"{/namespaces/1,}
}

# ignore_resets: for programs whose server will be killed. Linux's NVMe/TCP host sends them SIGPIPE if their
# request meets the reset, although it retries the request.
ignore_resets() { trap '' PIPE; }

disconnect_nvme() { nvme disconnect-all; eventually fails compgen -G '/sys/class/nvme/nvme*' >/dev/null; }

# check_linux_host rdma|tcp ADDRESS FILE: everything that a Linux host does with our volume "disk".
check_linux_host() {
  local line=$(printed "nvme+$1" disk) disk controller
  nvme discover -t "$1" -a "$2" -s 4420 | grep -F "${line##* }" >/dev/null
  disk=$(new_disk $line)
  controller=/dev/$(ls /sys/class/nvme)
  check_file_system "$disk"
  (($(du -m "$3" | cut -f1) < 14)) # fstrim has freed fio's 16 MiB
  passed "discovery, a file system, fio and fstrim over $1"

  for command in id-ctrl list-ns smart-log error-log fw-log effects-log; do nvme $command "$controller" >/dev/null; done
  for command in id-ns ns-descs flush; do nvme $command "$disk" >/dev/null; done
  for offset in 0 8 0x14 0x1c; do nvme get-property "$controller" -o $offset >/dev/null; done
  for feature in 1 2 4 6 7 0xb 0xf; do nvme get-feature "$controller" -f $feature >/dev/null; done
  fio_verify "$disk" --bs=1M --bsrange=1M-4M
  blkdiscard -fz -o 4096 -l 1M "$disk" 2>/dev/null
  cmp -i 4096:0 -n 1M "$disk" /dev/zero
  passed "identify, logs, features, large transfers and zeroing over $1"

  nvme resv-register "$disk" --nrkey=0x1122 --rrega=0 --cptpl=3 >/dev/null
  nvme resv-acquire "$disk" --crkey=0x1122 --rtype=1 --racqa=0 >/dev/null
  nvme resv-report "$disk" --eds >/lab/report
  grep -q 'rkey *: 1122' /lab/report; grep -q 'rtype *: 1' /lab/report
  fails on "$server_side" "millrace bench nvme+$1://$2/disk --rw write --force --time 10ms" >/lab/refusal 2>&1
  grep -q 'another host holds a reservation' /lab/refusal
  nvme resv-release "$disk" --crkey=0x1122 --rtype=1 --rrela=0 >/dev/null
  nvme resv-register "$disk" --crkey=0x1122 --rrega=1 >/dev/null
  passed "reservations over $1"

  expect_warning "nvme[0-9]*: resetting controller"
  nvme reset "$controller"
  fio_verify "$disk" --size=2M
  disconnect_nvme
  passed "reset and disconnect over $1"
}
