# The .deb under a real systemd, the archive, an install from git, and the documented programs in a module of their own.
# packages: nvme-cli systemd git man-db
source /lab/lib/nvme.sh
job="millrace serve mem:64M --run 'millrace bench nvme+rdma://127.0.0.1/mem --rw randrw --verify --force --time 300ms'"
as_packaged='export CGO_ENABLED=0 GOFLAGS="-trimpath -mod=mod" GOPROXY=off XDG_STATE_HOME=$PWD/xdg' # so that the builds share a cache
on_host 'rm -rf dist clone example && "$LAB_SOURCE/packaging/build" dist amd64 >/dev/null'

on_host "$as_packaged; git clone -q file://\$LAB_SOURCE clone && GOBIN=\$PWD/installed go -C clone install ./cmd/millrace &&
  PATH=\$PWD/installed:/usr/bin $job" | grep -x verified >/dev/null
passed "an install from a git URL runs the main job"

on_host "$as_packaged; mkdir -p unpacked && tar -C unpacked --strip-components=1 -xf dist/*amd64.tar.gz &&
  PATH=\$PWD/unpacked/bin:/usr/bin $job" | grep -x verified >/dev/null
passed "so does the archive"

cat >/lab/examples.sh <<'END'
set -e
module=github.com/millrace-storage/millrace
mkdir example; cd example; go mod init example 2>/dev/null
go mod edit -require=$module@v0.0.0 -replace=$module="$LAB_SOURCE"; cp "$LAB_SOURCE/go.sum" .
cat "$LAB_SOURCE"/{docs/guides/embedding.md,*.md} | awk '
  /^```/ { file = "" }
  /^package main$/ { system("mkdir program" ++count); file = "program" count "/main.go" }
  file { print >file }'
go vet ./...; go build -o bin/ ./...
if go list -deps ./... | grep -E 'cobra|bubbletea|prometheus|go-toml'; then exit 1; fi
bin/program1 | grep -x 'read back: hello'
END
on_host "$as_packaged; bash examples.sh"
passed "the whole programs in the guide and the README ($(ls /lab/example/bin | wc -l)) build in another module, without the command's dependencies"

rm /usr/local/bin/millrace; hash -r
dpkg --no-triggers --path-include='/usr/share/*' -i /lab/dist/*.deb >/lab/dpkg.log
(cd / && eval "$job") | grep -x verified >/dev/null
man millrace | grep -e --read-only >/dev/null
bash -n /usr/share/bash-completion/completions/millrace
passed "the .deb installs, runs the main job, and has its manual"

# The guest has no init of its own, so systemd gets a process namespace.
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir -p /run/systemd/system/millrace.service.d
printf '[Unit]\nDefaultDependencies=no\n[Service]\nStandardOutput=append:/lab/serve.log\n' >/run/systemd/system/millrace.service.d/lab.conf
ln -s /dev/null /run/systemd/system/systemd-tmpfiles-setup.service
container=lab unshare --pid --fork --mount-proc /usr/lib/systemd/systemd --unit=millrace.service --log-target=console >/lab/systemd.log 2>&1 &
init=$!
systemctl() { nsenter --pid=/proc/$init/ns/pid_for_children --mount=/proc/$init/ns/mnt systemctl "$@"; }
eventually systemctl is-active --quiet millrace 2>/dev/null

modprobe loop
truncate -s 64M /dev/shm/device.img; device=$(losetup -f --show /dev/shm/device.img)
chown millrace "$device" /dev/shm/device.img
printf '[[volume]]\nname = "device"\nsource = "%s"\n[[volume]]\nname = "file"\nsource = "/dev/shm/device.img"\n' "$device" >>/etc/millrace/millrace.toml
fails systemctl reload millrace 2>/dev/null # the file is behind the device
sed -i '/name = "file"/,$c\name = "mem"\nsource = "mem:16M"' /etc/millrace/millrace.toml
systemctl reload millrace
millrace status >/lab/serve.out
disk=$(new_disk $(printed nvme+tcp device) --reconnect-delay 1)
check_client guest nvme+rdma://127.0.0.1/device
fails grep 'worker threads' /lab/serve.log # io_uring passes the filter
fails setpriv --reuid=nobody --regid=nogroup --clear-groups millrace status --state-dir /var/lib/millrace 2>/dev/null
passed "the hardened unit starts, reloads, and serves a block device; another user cannot ask it"

expect_warning 'nvme nvme[0-9]+: |nvme[0-9cn]+: no usable path|nvme_ns_head_submit_bio: [0-9]+ callbacks suppressed'
systemctl restart millrace
fio_verify "$disk" --size=2M
disconnect_nvme
systemctl stop millrace
[[ $(systemctl show -P Result millrace) == success ]]
passed "it restarts under a connected host, and stops cleanly"
