# Our RNBD client against Linux's server: over rxe in both key modes, and over siw, which cannot carry it.
source /lab/lib/rnbd.sh
soft_rdma rxe
second_address
truncate -s 64M /dev/shm/served.img
loop=$(losetup -f --show /dev/shm/served.img)
url="rnbd://$GUEST$loop?fabric=hardware"
head -c 8M /dev/urandom >/dev/shm/random
# What Linux's server logs for a cut, and for the client's asking whether the path is gone.
expect_warning 'WR flushed|Path with same addr exists|session allocation failed: -17|Session in wrong state|path .* is disconnected|session is disconnected'
for mode in Y N; do
  serve_rnbd always_invalidate=$mode
  check_client guest "$url"
  millrace cp /dev/shm/random "$url" --force
  cmp -n 8M /dev/shm/random "$loop"
  passed "verified I/O with always_invalidate=$mode"

  millrace bench "$url&source=$GUEST&path=$SECOND,$SECOND&sessname=both" --rw randrw --verify --force --time 6s >/lab/bench.log 2>&1 &
  eventually test -e "/sys/class/rtrs-server/both/paths/ip:$SECOND@ip:$SECOND"
  for address in $GUEST $SECOND; do
    sleep 1.5; put "/sys/class/rtrs-server/both/paths/ip:$address@ip:$address/disconnect" 1
  done
  wait $! || { cat /lab/bench.log >&2; false; }
  (($(grep -c 'path lost' /lab/bench.log) == 2))
  passed "either path is cut under verified writes"
done

expect_warning "Device already opened as 'RW'|Opening device .* failed.*(EPERM|ENOENT)"
millrace bench "$url" --time 10m >/dev/null 2>&1 &
eventually compgen -G '/sys/class/rnbd-server/ctl/devices/*/sessions/*' >/dev/null
fails millrace info "$url" 2>/lab/refusal
grep -q 'already has a writer' /lab/refusal
millrace info "$url&access_mode=ro&nr_poll_queues=-1" --json | grep '"nr_poll_queues": 2' >/dev/null
kill $!; { wait $! || true; }
fails millrace info "rnbd://$GUEST/dev/none?fabric=hardware" 2>/lab/refusal
grep -q 'no such volume' /lab/refusal
passed "a second writer, a reader, and a missing device"

soft_rdma siw
serve_rnbd
fails on_host "millrace info rnbd://$GUEST$loop" >/lab/refusal
grep -q 'immediate data' /lab/refusal
fails millrace info "$url" 2>/lab/refusal
grep -q 'immediate data' /lab/refusal
passed "a clear refusal without immediate data"
