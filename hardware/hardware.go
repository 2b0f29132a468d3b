// Package hardware lets a program use InfiniBand, RoCE and iWARP cards. Import it for its effect:
//
//	import _ "github.com/millrace-storage/millrace/hardware"
//
// The program then links the C library dynamically, and loads rdma-core when it first needs a card. It still
// builds without cgo or C headers, and runs where rdma-core is not installed.
package hardware

import (
	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/rdma/ibverbs"
)

func init() { engine.LoadCards = ibverbs.Load }
