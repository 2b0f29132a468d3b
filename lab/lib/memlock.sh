# check_locked_memory SCHEME SOURCE PATH: as an ordinary user on the card, a server of SOURCE and a client of PATH
# move the largest requests within 8 MiB of locked memory each. A tiny limit is named, with its remedy.
check_locked_memory() {
  chmod a+rw /dev/infiniband/*
  limited() {
    (ulimit -l "$1" && setpriv --reuid=65534 --regid=65534 --clear-groups millrace serve "$source" --listen $GUEST --allow $GUEST \
      --state-dir /dev/shm/limited --run "millrace bench '$url' --rw randrw --bs 512k --depth 16 --verify --force --time 500ms" >/lab/bench.log 2>&1)
  }
  local source=$2 url=$1://$GUEST/$3?fabric=hardware
  limited 8192 || { cat /lab/bench.log >&2 && return 1; }
  grep -qx verified /lab/bench.log
  expect_warning "rxe_reg_user_mr: returned err = -12"
  fails limited 256
  grep -q 'more locked memory, and the limit is 256 KiB.*ulimit -l' /lab/bench.log
  passed "$1 fits in 8 MiB of locked memory, and names a tiny limit"
}
