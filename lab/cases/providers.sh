# The providers' conformance suite and the engine's tests, on the ibverbs provider over rxe.
# packages: libibverbs-dev librdmacm-dev
# tests: ./internal/rdma ./internal/rdma/ibverbs ./internal/engine
on_host 'ibverbs.test -test.v' | grep '^--- PASS: TestStructuresMatchTheHeaders'
passed "every mirrored structure matches rdma-core's headers"
soft_rdma rxe
expect_warning "rxe0: qp#[0-9]* .*non-flush error status" # the suite makes bad accesses
rdma.test -card $GUEST -test.timeout 3m
passed "the conformance suite"
engine.test -card $GUEST -test.timeout 5m
passed "the engine's tests"
