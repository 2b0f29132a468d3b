# For the scripts in bench/rxe, which hold our targets against Linux's in one boot.

# compare_rates NAME OURS THEIRS: drives two disks or files in turn, and prints rows for docs/performance.md.
compare_rates() {
  local job
  for job in randread:32 randwrite:32 randread:1; do
    for _ in 1 2 3; do
      for disk in "$2" "$3"; do
        fio --name=rate --filename="$disk" --direct=1 --ioengine=libaio --bs=4k --size=16M --rw="${job%:*}" --iodepth="${job#*:}" \
          --time_based --runtime=1500ms --minimal | awk -F';' '{ printf "%d ", $8 + $49 }'
      done
      echo
    done | awk '{ print $1 / $2, $1, $2 }' | sort -n | xargs | awk -v name="$1" -v job="$job" '{
      split(job, part, ":"); sub(/rand/, "", part[1])
      printf "| `rxe/%s-%s-%d` | 4 KiB %ss, depth %d | %d/s | Linux: %d/s | **%.2f** (%.2f–%.2f) | 1%s |\n",
        name, part[1], part[2], part[1], part[2], $5, $6, $4, $1, $7, $4 < 1 ? ", **short**" : "" }'
  done
  passed "$1 measured"
}
