# fio on a millrace map of each scheme, against a map of NVMe/TCP. The server runs natively. Run it with lab/run.
source /lab/lib/rates.sh
rate_jobs='randread:4:32 write:120:8' rate_peer='a map of NVMe/TCP' rate_goal=0.8 rate_rounds=5
modprobe ublk_drv
mappers=()
map() {
  : >/lab/map.out
  millrace map "$1" >/lab/map.out &
  mappers+=($!)
  eventually grep -q /dev/ /lab/map.out
  disk=$(</lab/map.out)
}

on_host 'mkdir folder && head -c 16M /dev/urandom | tee disk.img >folder/disk.img'
start_server host disk.img folder --no-root-squash
map "nvme+tcp://$HOST/disk"
reference=$disk
for url in {nvme+rdma,rnbd,srp,iser,iscsi}://$HOST/disk {nfs,nfs+rdma}://$HOST/folder/disk.img; do
  map "$url"
  scheme=${url%%:*}
  compare_rates "map/${scheme/+/-}" "$disk" "$reference"
done
kill "${mappers[@]}"; wait "${mappers[@]}"
stop_server
