# A case for lab/run: the torture tests that need a card or a cluster.
# tests: ./torture
source /lab/lib/ceph.sh
start_ceph
with_ceph "torture.test -ceph -test.run 'SameBytes|Linearizable'"
passed "the script and concurrent hosts, on Ceph"
soft_rdma rxe
torture.test -card $GUEST -test.run 'SameBytes|Linearizable'
passed "the same through the ibverbs provider"
