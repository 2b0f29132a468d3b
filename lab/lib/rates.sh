# For the scripts in bench/rxe, which hold two disks against each other in one boot.
rate_jobs='randread:4:32 randwrite:4:32 randread:4:1' # pattern, KiB and depth
rate_peer=Linux rate_goal=1 rate_rounds=21 rate_cores=0,1

# start_apart ARGUMENTS...: start_server in the guest, on one core, with fio on the other.
start_apart() {
  taskset -pc 1 $$ >/dev/null; start_server guest "$@"; taskset -pc 0,1 $$ >/dev/null
  rate_cores=0
}

# compare_rates NAME OURS THEIRS: drives two disks or files in turn, and prints rows for docs/performance.md.
compare_rates() {
  local job pattern size depth disk options
  for job in $rate_jobs; do
    IFS=: read -r pattern size depth <<<"$job"
    options=(--direct=1 --ioengine=libaio --bs="${size}k" --size=16M --rw="$pattern" --iodepth="$depth" --time_based
      --ramp_time=200ms --runtime=1 --stonewall --minimal --cpus_allowed=$rate_cores)
    for _ in $(seq $rate_rounds); do
      for disk in "$2" "$3"; do options+=(--name=rate --filename="$disk"); done
    done
    fio "${options[@]}" | awk -F';' '{ print $8 + $49 }' | paste - - | awk '{ print $1 / $2, $1, $2 }' | sort -n |
      awk -v name="$1" -v kind="${pattern#rand}" -v size="$size" -v depth="$depth" -v peer="$rate_peer" -v goal=$rate_goal '
        { ratio[NR] = $1; ours[NR] = $2; theirs[NR] = $3 }
        END {
          m = (NR + 1) / 2
          printf "| `%s-%s-%d` | %d KiB %ss, depth %d | %d/s | %s: %d/s | **%.2f** (%.2f–%.2f) | %s%s |\n", name, kind, depth, size,
            kind, depth, ours[m], peer, theirs[m], ratio[m], ratio[1], ratio[NR], goal, ratio[m] < goal ? ", **short**" : ""
        }'
  done
  passed "$1 measured"
}
