# Verified I/O that goes on in the background, against a server on the host.

# start_load DISK[@OFFSET]...: writes and verifies 4 MiB of each, again and again.
start_load() {
  local place jobs=()
  for place; do
    [[ $place == *@* ]] || place+=@0
    jobs+=(--name="$place" --filename="${place%@*}" --offset="${place#*@}")
  done
  fio --thread --eta=never --direct=1 --ioengine=libaio --rw=randwrite --bs=16k --size=4M --iodepth=8 --time_based --runtime=1h \
    --verify=crc32c --verify_backlog=64 --verify_fatal=1 --verify_state_save=0 --output=/lab/load.log "${jobs[@]}" &
  load_pid=$! load_jobs=$#
  await_load
}

# await_load: waits until each job's host has written, and read back, in the server that runs now.
await_load() {
  loaded() { (($(on_host 'millrace status --json --state-dir state' |
    awk '/"session"/ { host = 1 } host && /"reads"/ { n += $2 + 0 > 200; host = 0 } END { print n + 0 }') >= load_jobs)); }
  eventually loaded || eventually loaded # fio is slow to start under emulation
}

# stop_load: every job must still be running, and have seen no error.
stop_load() {
  kill -INT "$load_pid"
  wait "$load_pid" || true # it reports the signal
  [[ $(grep -c ': err= 0:' /lab/load.log) == "$load_jobs" ]] || { cat /lab/load.log >&2 && return 1; }
}
