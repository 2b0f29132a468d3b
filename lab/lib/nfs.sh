# Linux's NFS client and server.
modprobe -a nfsv3 rpcrdma

# mount_printed nfs|nfs+rdma NAME: runs the line that serve printed, which mounts on /mnt.
mount_printed() { eval "$(printed "$1" "$2")"; }

# make_source: packs some of Go's source as /lab/source.tar, and unpacks it in /run/source.
make_source() {
  on_host 'tar -C "$(go env GOROOT)/src" -chf source.tar container go/ast text/tabwriter'
  mkdir /run/source; tar -C /run/source -xf /lab/source.tar
}

# make_export SIDE FOLDER: fills a folder with 100,000 files, and a git repository of the source.
make_export() {
  make_source
  on_host 'git init -q origin && cd origin && tar -xf ../source.tar && git add . &&
    git -c user.name=lab -c user.email=lab@example.invalid commit -qm source && git -c gc.writeCommitGraph=false gc -q'
  on "$1" "mkdir -p $2/many && cp -r origin/.git $2/origin && cd $2/many && seq 100000 | xargs touch"
}

# check_linux_mount nfs|nfs+rdma: what a Linux host does with our export "share".
check_linux_mount() {
  mount_printed "$1" share
  local work=$(mktemp -d /mnt/work.XXXXXX)
  tar -C "$work" -xf /lab/source.tar
  git clone -q --no-hardlinks /mnt/origin "$work.git"
  umount /mnt; mount_printed "$1" share # so that nothing is compared with the host's cache
  diff -r /run/source "$work"
  git -C "$work.git" fsck --no-progress
  fio_verify "$work/fio" --size=8M --bsrange=4k-1M
  [[ $(ls -f /mnt/many | LC_ALL=C sort -u | wc -l) == 100002 ]]
  check_names "$work"
  rm -r "$work" "$work.git"
  umount /mnt
  passed "a source tree, git, fio, 100,000 files and odd names over $1 on $(ls /sys/class/infiniband)"
}

# check_names FOLDER: odd names, every type of file, and sizes that need XDR padding.
check_names() {
  local name long=$(printf 'x%.0s' {1..255}) far=$(printf 'y/%.0s' {1..2000})
  for name in 'a b' 'é日本' $'\xff\xfe' "$long"; do echo "$name" >"$1/$name"; done
  ln -s "$far" "$1/far"; mkfifo "$1/pipe"; ln "$1/a b" "$1/hard"; mv "$1/$long" "$1/${long%x}y"
  head -c 70001 /lab/source.tar >"$1/odd"
  sync; echo 2 >/proc/sys/vm/drop_caches
  for name in 'a b' 'é日本' $'\xff\xfe'; do [[ $(<"$1/$name") == "$name" ]]; done
  [[ $(<"$1/${long%x}y") == "$long" && $(readlink "$1/far") == "$far" && -p $1/pipe && $1/hard -ef "$1/a b" ]]
  dd if="$1/odd" iflag=direct bs=70001 status=none | cmp - <(head -c 70001 /lab/source.tar)
}

# check_restart nfs|nfs+rdma SIDE ARGUMENTS...: files that are open, one of them moved, outlive kill -9.
check_restart() {
  mount_printed "$1" share
  local work=$(mktemp -d /mnt/work.XXXXXX) writer
  mkdir "$work/old"; exec 7>"$work/old/log"; echo before >&7; mv "$work/old" "$work/new"
  fio_verify "$work/fio" --size=8M --bsrange=4k-64k --rate=4m &
  writer=$!
  eventually test -s "$work/fio"; sleep 0.5
  stop_server KILL
  kill -0 $writer # it has not finished
  start_server "${@:2}" 7>&-
  echo after >&7; exec 7>&-; wait $writer
  umount /mnt; mount_printed "$1" share
  [[ $(<"$work/new/log") == $'before\nafter' ]]
  umount /mnt
  passed "kill -9 and a restart under open files over $1"
}

# serve_nfsd FOLDER, on a tmpfs
serve_nfsd() {
  modprobe nfsd; mount -t nfsd nfsd /proc/fs/nfsd; mkdir -p /run/rpcbind; rpcbind
  exportfs -o rw,fsid=1,no_root_squash,insecure,no_subtree_check "192.0.2.0/24:$1"
  rpc.mountd; rpc.nfsd -N 4 --rdma=20049 4
}

# check_nfs_client host|guest URL: our client does verified I/O in that folder, and copies a tree there and back.
check_nfs_client() {
  local folder=${2%%\?*} options=${2#"${2%%\?*}"} name=t$RANDOM
  on "$1" "mkdir $name && tar -C $name -xf source.tar container && ln -s $(printf 'y/%.0s' {1..2000}) $name/far &&
    head -c 4200001 /dev/urandom >$name/data && millrace cp $name '$2' && millrace cp '$folder/$name$options' $name.back &&
    diff -r --no-dereference $name $name.back"
  check_client "$1" "$folder/$name/data$options"
}
