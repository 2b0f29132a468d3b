# The experiments of mechanisms.go on the ibverbs provider. Run it with lab/run. Private receive queues for
# 1,000 connections would not fit in the guest's memory.
# programs: ./bench
soft_rdma rxe
taskset -c 1 bench -address $GUEST -cases mechanism -rounds 3 -crowd 200 | sed 's|`mechanism/|`rxe-mechanism/|'
passed measured
