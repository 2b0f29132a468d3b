# DH-HMAC-CHAP: Linux's host authenticates to us, and we to Linux's target. A wrong key gets in nowhere.
# packages: nvme-cli
source /lab/lib/nvme.sh
soft_rdma siw
HOST_NQN=nqn.2027-01.example:host
host_key=$(nvme gen-dhchap-key --nqn $HOST_NQN --hmac 2) controller_key=$(nvme gen-dhchap-key) wrong=$(nvme gen-dhchap-key)
MILLRACE_NVME_HOST_KEY=$host_key MILLRACE_NVME_CONTROLLER_KEY=$controller_key # for the printed line
expect_warning 'qid 0: (authentication|authenticated|controller authentication|no key)|failed to connect queue: 0'
expect_warning 'qid 0 (auth_send|authentication) failed|authentication failure|fatal error occurred|nvmet: ctrl [0-9]+ qid 0.*fail|QP fatal error'
expect_warning 'nvmet_rdma: .*send queue drained' # siw's event when nvmet hangs up on a wrong key before our host does

(umask 077; cat >/lab/auth.toml) <<END
protocols = ["nvme"]
[[volume]]
name = "disk"
source = "mem:64M"
[volume.secrets]
nvme_host_key = "$host_key"
nvme_controller_key = "$controller_key"
END
proved() { (($(dmesg | grep -c 'qid 0: controller authenticated') == $1)); }
start_server host --config auth.toml
for transport in rdma tcp; do
  line=$(printed nvme+$transport disk); bare=${line%% --dhchap*}
  disk=$(new_disk eval "$line")
  proved 1
  controller=$(echo /sys/class/nvme/nvme*)
  # Writing the key makes Linux authenticate every queue again.
  put "$controller/dhchap_secret" "$host_key"
  fio_verify "$disk" --size=4M
  eventually proved 2
  [[ $(<"$controller/state") == live ]]
  disconnect_nvme
  disk=$(new_disk $bare --dhchap-secret "$host_key")
  dd if="$disk" of=/dev/null count=1 iflag=direct status=none
  disconnect_nvme
  check_kernel_log; dmesg --clear
  passed "Linux's host over $transport: mutual, again while connected, and one-way"

  fails $bare 2>/dev/null
  fails $bare --dhchap-secret "$wrong" 2>/dev/null
  fails $bare --dhchap-secret "$host_key" --dhchap-ctrl-secret "$wrong" 2>/dev/null
  fails compgen -G '/sys/block/nvme*'
  check_kernel_log; dmesg --clear
  passed "no key and wrong keys from Linux's host over $transport"
done
stop_server
fails grep -q DHHC /lab/serve.log /lab/serve.out

echo "$host_key" >/lab/host.key; echo "$controller_key" >/lab/controller.key; echo "$wrong" >/lab/wrong.key
truncate -s 64M /dev/shm/nvmet.img
allowed=/sys/kernel/config/nvmet/hosts/$HOST_NQN subsystem=/sys/kernel/config/nvmet/subsystems/$LAB_NQN
mkdir "$allowed"; put "$allowed/dhchap_key" "$host_key"; put "$allowed/dhchap_ctrl_key" "$controller_key"
denied() { fails on_host "millrace info '$1'" >/lab/refusal; grep -qE "$2" /lab/refusal; }
for transport in rdma tcp; do
  serve_nvmet /dev/shm/nvmet.img $transport
  put "$subsystem/attr_allow_any_host" 0; ln -s "$allowed" "$subsystem/allowed_hosts/"
  url="nvme+$transport://$GUEST/$LAB_NQN?hostnqn=$HOST_NQN"
  choices='sha256:null sha384:ffdhe2048 sha512:ffdhe3072'
  [[ $transport == rdma ]] || choices='sha256:ffdhe4096 sha384:ffdhe6144 sha512:ffdhe8192 sha256:ffdhe2048'
  for choice in $choices; do
    put "$allowed/dhchap_hash" "hmac(${choice%:*})"; put "$allowed/dhchap_dhgroup" "${choice#*:}"
    on_host "millrace bench '$url&host_key_file=host.key&controller_key_file=controller.key' --rw randrw --verify --force --time 100ms" >/lab/bench.log ||
      { cat /lab/bench.log >&2 && false; }
  done
  on_host "MILLRACE_NVME_HOST_KEY=\$(cat host.key) millrace info '$url'" >/dev/null
  passed "our host against nvmet over $transport: mutual with $choices, and one-way"

  denied "$url" 'demands authentication'
  denied "$url&host_key_file=wrong.key" 'refused this host|after a wrong key'
  denied "$url&host_key_file=host.key&controller_key_file=wrong.key" 'did not prove itself'
  passed "no key and wrong keys against nvmet over $transport"
  rm "$subsystem"/allowed_hosts/*; stop_nvmet
done
