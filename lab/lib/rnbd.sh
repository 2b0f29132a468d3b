# Linux's RNBD client and server.
modprobe -a loop rnbd-client

# map_rnbd OPTION...: prints the device that Linux's client has made.
map_rnbd() { new_disk put /sys/class/rnbd-client/ctl/map_device "$*"; }

# refused REASON OPTION...: Linux's client cannot map that, for that reason.
refused() {
  fails put /sys/class/rnbd-client/ctl/map_device "${*:2}" 2>/lab/refusal
  grep -q "$1" /lab/refusal
}

unmap_rnbd() { put "/sys/block/${1#/dev/}/rnbd/unmap_device" normal; }

# serve_rnbd [MODULE OPTION...]: starts Linux's server, in place of an earlier one.
serve_rnbd() {
  modprobe -r rnbd-server rtrs-server
  modprobe rtrs-server "$@"; modprobe rnbd-server
}

# second_address: gives the guest one more address on the same device, $SECOND.
second_address() { SECOND=192.0.2.3; ip addr add $SECOND/24 dev eth0; }
