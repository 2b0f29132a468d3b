package ibverbs

import "unsafe"

// These mirror rdma-core's structures on 64-bit Linux. Each tag is the C field's name, which a test
// checks against the headers. Structures that the library allocates end at the last field used.

type cDevice struct {
	_         [20]byte
	transport int32    `c:"transport_type"`
	name      [64]byte `c:"name"`
}

type cContext struct {
	device      *cDevice `c:"device"`
	_           [88]byte
	pollCQ      uintptr `c:"ops.poll_cq"`
	notifyCQ    uintptr `c:"ops.req_notify_cq"`
	_           [56]byte
	postSRQ     uintptr `c:"ops.post_srq_recv"`
	_           [32]byte
	postSend    uintptr `c:"ops.post_send"`
	postReceive uintptr `c:"ops.post_recv"`
	_           [44]byte
	asyncFD     int32 `c:"async_fd"`
	vectors     int32 `c:"num_comp_vectors"`
}

type cDeviceAttr struct {
	_           [112]byte
	maxQueue    int32  `c:"max_qp_wr"`
	abilities   uint32 `c:"device_cap_flags"`
	_           [12]byte
	maxCQ       int32 `c:"max_cqe"`
	_           [8]byte
	maxReadsIn  int32 `c:"max_qp_rd_atom"`
	_           [8]byte
	maxReadsOut int32 `c:"max_qp_init_rd_atom"`
	_           [52]byte
	srqs        int32 `c:"max_srq"`
	maxSRQ      int32 `c:"max_srq_wr"`
	_           [12]byte
}

type cChannel struct {
	_  uintptr
	fd int32 `c:"fd"`
}

type cMR struct {
	_    [36]byte
	lkey uint32 `c:"lkey"`
	rkey uint32 `c:"rkey"`
}

type cSRQInit struct {
	_       uintptr
	entries uint32 `c:"attr.max_wr"`
	maxSGE  uint32 `c:"attr.max_sge"`
	_       [8]byte
}

type cQPInit struct {
	_            uintptr
	sendCQ       uintptr `c:"send_cq"`
	receiveCQ    uintptr `c:"recv_cq"`
	srq          uintptr `c:"srq"`
	sendDepth    uint32  `c:"cap.max_send_wr"`
	receiveDepth uint32  `c:"cap.max_recv_wr"`
	sendSGEs     uint32  `c:"cap.max_send_sge"`
	receiveSGEs  uint32  `c:"cap.max_recv_sge"`
	maxInline    uint32  `c:"cap.max_inline_data"`
	kind         int32   `c:"qp_type"`
	_            [8]byte
}

type cQP struct {
	_      [52]byte
	number uint32 `c:"qp_num"`
}

type cQPAttr struct {
	state    int32 `c:"qp_state"`
	_        [124]byte
	rnrTimer uint8 `c:"min_rnr_timer"`
	_        [15]byte
}

type cSGE struct {
	address uintptr `c:"addr"`
	length  uint32  `c:"length"`
	key     uint32  `c:"lkey"`
}

type cSendWR struct {
	id        uint64  `c:"wr_id"`
	next      uintptr `c:"next"`
	list      uintptr `c:"sg_list"`
	count     int32   `c:"num_sge"`
	opcode    int32   `c:"opcode"`
	flags     uint32  `c:"send_flags"`
	immediate [4]byte `c:"imm_data"`
	address   uint64  `c:"wr.rdma.remote_addr"`
	key       uint32  `c:"wr.rdma.rkey"`
	_         [76]byte
}

type cReceiveWR struct {
	id    uint64  `c:"wr_id"`
	next  uintptr `c:"next"`
	list  uintptr `c:"sg_list"`
	count int32   `c:"num_sge"`
}

type cCompletion struct {
	id        uint64 `c:"wr_id"`
	status    int32  `c:"status"`
	opcode    int32  `c:"opcode"`
	_         uint32
	length    uint32  `c:"byte_len"`
	immediate [4]byte `c:"imm_data"`
	qp        uint32  `c:"qp_num"`
	_         uint32
	flags     uint32 `c:"wc_flags"`
	_         [8]byte
}

type cAsyncEvent struct {
	element uintptr `c:"element"`
	kind    int32   `c:"event_type"`
}

type cEventChannel struct {
	fd int32 `c:"fd"`
}

type cSockaddr [128]byte

type cID struct {
	verbs  *cContext `c:"verbs"`
	_      [16]byte
	qp     *cQP      `c:"qp"`
	local  cSockaddr `c:"route.addr.src_storage"`
	remote cSockaddr `c:"route.addr.dst_storage"`
}

type cConnParam struct {
	privateData unsafe.Pointer `c:"private_data"`
	length      uint8          `c:"private_data_len"`
	readsIn     uint8          `c:"responder_resources"`
	readsOut    uint8          `c:"initiator_depth"`
	_           uint8
	retries     uint8 `c:"retry_count"`
	rnrRetries  uint8 `c:"rnr_retry_count"`
	_           [10]byte
}

type cEvent struct {
	id       *cID       `c:"id"`
	listener *cID       `c:"listen_id"`
	kind     int32      `c:"event"`
	status   int32      `c:"status"`
	param    cConnParam `c:"param.conn"`
}

const (
	transportIWARP    = 1
	deviceInvalidates = 1 << 21

	accessLocalWrite  = 1
	accessRemoteWrite = 2
	accessRemoteRead  = 4

	qpReliable     = 2
	qpStateError   = 6
	qpMaskState    = 1 << 0
	qpMaskRNRTimer = 1 << 15

	wrWrite          = 0
	wrWriteImmediate = 1
	wrSend           = 2
	wrRead           = 4
	wrSendInvalidate = 9
	sendSignaled     = 2
	sendInline       = 8

	wcReceiveWritten = 129
	wcWithImmediate  = 2

	asyncQPFatal   = 1
	asyncQPRequest = 2
	asyncQPAccess  = 3
	asyncLastWQE   = 16

	portSpaceTCP     = 0x106
	optionLevelID    = 0
	optionFamilyOnly = 2

	eventAddressResolved = 0
	eventRouteResolved   = 2
	eventConnectRequest  = 4
	eventRejected        = 8
	eventEstablished     = 9
	eventDisconnected    = 10
	eventAddressChange   = 14
	eventTimewaitExit    = 15
)
