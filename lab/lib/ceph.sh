# A Ceph cluster on the host's side, and gateways to it.

start_ceph() { on_host "bash lib/ceph-cluster ceph"; }

# with_ceph 'SHELL COMMAND': on_host, for a client of the cluster.
with_ceph() { on_host "export CEPH_CONF=\$PWD/ceph/ceph.conf; $*"; }

# start_gateway N VOLUME...: gateway N serves NVMe on port 442N, with a state folder of its own.
start_gateway() {
  : >/lab/gateway$1.out
  with_ceph "MILLRACE_CEPH_USER=gateway millrace serve --name cluster --listen $HOST --allow $GUEST --protocols nvme \
    --port nvme=442$1 --state-dir gateway$1 ${*:2} >>gateway$1.out 2>>serve.log & echo \$! >gateway$1.pid"
  eventually grep -q :// /lab/gateway$1.out
}

# signal_gateway N SIGNAL
signal_gateway() { on_host "kill -$2 $(</lab/gateway$1.pid)"; }
