//go:build headers

// The lab runs this, since it needs a C compiler and rdma-core's headers.

package ibverbs

import (
	"fmt"
	"os/exec"
	"reflect"
	"strings"
	"testing"
)

func TestStructuresMatchTheHeaders(t *testing.T) {
	var source strings.Builder
	source.WriteString("#include <stddef.h>\n#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n")
	check := func(format string, args ...any) {
		fmt.Fprintf(&source, "_Static_assert(%s, %[1]q);\n", fmt.Sprintf(format, args...))
	}
	for _, s := range []struct {
		name   string
		mirror any
		ours   bool // allocated on this side, so the whole size counts
	}{
		{"ibv_device", cDevice{}, false}, {"ibv_context", cContext{}, false}, {"ibv_device_attr", cDeviceAttr{}, true},
		{"ibv_comp_channel", cChannel{}, false}, {"ibv_mr", cMR{}, false}, {"ibv_srq_init_attr", cSRQInit{}, true},
		{"ibv_qp_init_attr", cQPInit{}, true}, {"ibv_qp", cQP{}, false}, {"ibv_qp_attr", cQPAttr{}, true}, {"ibv_sge", cSGE{}, true},
		{"ibv_send_wr", cSendWR{}, true}, {"ibv_recv_wr", cReceiveWR{}, true}, {"ibv_wc", cCompletion{}, true},
		{"ibv_async_event", cAsyncEvent{}, true}, {"rdma_event_channel", cEventChannel{}, false}, {"rdma_cm_id", cID{}, false},
		{"rdma_conn_param", cConnParam{}, true}, {"rdma_cm_event", cEvent{}, false},
	} {
		mirror := reflect.TypeOf(s.mirror)
		if s.ours {
			check("sizeof(struct %s) == %d", s.name, mirror.Size())
		}
		for field := range mirror.Fields() {
			if name := field.Tag.Get("c"); name != "" {
				check("offsetof(struct %s, %s) == %d", s.name, name, field.Offset)
				check("sizeof(((struct %s *)0)->%s) == %d", s.name, name, field.Type.Size())
			} else if field.Name != "_" {
				t.Errorf("%s.%s names no C field", mirror, field.Name)
			}
		}
	}
	for name, value := range map[string]int{
		"IBV_TRANSPORT_IWARP": transportIWARP, "IBV_ACCESS_LOCAL_WRITE": accessLocalWrite, "IBV_ACCESS_REMOTE_WRITE": accessRemoteWrite,
		"IBV_ACCESS_REMOTE_READ": accessRemoteRead, "IBV_QPT_RC": qpReliable, "IBV_QPS_ERR": qpStateError, "IBV_QP_STATE": qpMaskState,
		"IBV_QP_MIN_RNR_TIMER": qpMaskRNRTimer, "IBV_WR_RDMA_WRITE": wrWrite, "IBV_WR_RDMA_WRITE_WITH_IMM": wrWriteImmediate,
		"IBV_WR_SEND": wrSend, "IBV_WR_RDMA_READ": wrRead, "IBV_SEND_SIGNALED": sendSignaled, "IBV_SEND_INLINE": sendInline,
		"IBV_WC_RECV_RDMA_WITH_IMM": wcReceiveWritten, "IBV_WC_WITH_IMM": wcWithImmediate, "IBV_EVENT_QP_FATAL": asyncQPFatal,
		"IBV_EVENT_QP_REQ_ERR": asyncQPRequest, "IBV_EVENT_QP_ACCESS_ERR": asyncQPAccess, "IBV_EVENT_QP_LAST_WQE_REACHED": asyncLastWQE,
		"RDMA_PS_TCP": portSpaceTCP, "RDMA_OPTION_ID": optionLevelID, "RDMA_OPTION_ID_AFONLY": optionFamilyOnly,
		"RDMA_CM_EVENT_ADDR_RESOLVED": eventAddressResolved, "RDMA_CM_EVENT_ROUTE_RESOLVED": eventRouteResolved,
		"RDMA_CM_EVENT_CONNECT_REQUEST": eventConnectRequest, "RDMA_CM_EVENT_REJECTED": eventRejected,
		"RDMA_CM_EVENT_ESTABLISHED": eventEstablished, "RDMA_CM_EVENT_DISCONNECTED": eventDisconnected,
		"RDMA_CM_EVENT_ADDR_CHANGE": eventAddressChange, "RDMA_CM_EVENT_TIMEWAIT_EXIT": eventTimewaitExit,
	} {
		check("%s == %d", name, value)
	}
	compiler := exec.Command("gcc-12", "-fsyntax-only", "-x", "c", "-")
	compiler.Stdin = strings.NewReader(source.String())
	if output, err := compiler.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
}
