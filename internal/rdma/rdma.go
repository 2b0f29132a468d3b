// Package rdma is the verbs-shaped interface between the engine and its providers: reliable connected
// queue pairs, set up through IP addresses.
//
// Creating and closing objects may block, and happens off the loop. Posting and polling never block, and
// happen only on the loop that the object was created for.
package rdma

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/millrace-storage/millrace/internal/reactor"
)

// Private data limits, the smallest among InfiniBand, RoCE and iWARP.
const (
	MaxRequestData = 56
	MaxReplyData   = 148
)

// MaxInline is the longest Send.Inline.
const MaxInline = 384

// Provider makes connections. Its methods are safe for concurrent use.
type Provider interface {
	// Owns reports whether it can listen on a local address.
	Owns(address netip.Addr) bool
	// Listen calls incoming, on a goroutine of its own, for each connection request.
	Listen(address netip.AddrPort, incoming func(Link)) (Listener, error)
	// Dial finds the way to remote, from local if that is valid. It returns ErrNoDevice if none of the
	// provider's devices leads there.
	Dial(ctx context.Context, local netip.Addr, remote netip.AddrPort) (Link, error)
}

// Listener is an open port.
type Listener interface {
	Address() netip.AddrPort
	// HoldsTCPPort reports that the TCP port of the same number is taken too, as it is on iWARP.
	HoldsTCPPort() bool
	Close()
}

// ErrNoDevice says that no RDMA card has the address or a route to it.
var ErrNoDevice = errors.New("no RDMA card serves this address")

// Params is what one end tells the other while connecting.
type Params struct {
	// PrivateData may arrive with trailing zeros.
	PrivateData []byte
	// ReadsIn is how many RDMA READs this end answers at once, and ReadsOut how many it issues.
	ReadsIn, ReadsOut int
}

// RejectedError is a refusal by the peer's application.
type RejectedError struct{ PrivateData []byte }

func (*RejectedError) Error() string { return "the peer refused the connection" }

// Link is one connection being set up: NewQP, then Connect or Accept. It is closed after its QP.
type Link interface {
	Device() Device
	Addresses() (local, remote netip.AddrPort)
	// Offer returns what the requester sent, as the requester sees it.
	Offer() Params
	NewQP(QPConfig) (QP, error)
	// Connect returns the acceptor's parameters. Receives may complete before it returns.
	Connect(ctx context.Context, params Params) (Params, error)
	// Accept lowers the READ depths to what the requester allows. Receives may complete before it returns.
	Accept(ctx context.Context, params Params) error
	Reject(privateData []byte)
	Close()
}

// Caps describes a device.
type Caps struct {
	Name string
	// Software devices use any memory without registration, and their QPs are Binders.
	Software bool
	// Immediate says that OpWriteImmediate works.
	Immediate bool
	// Invalidates says that OpSendInvalidate works.
	Invalidates bool
	// WaitsForReceive says that a message which finds no receive is delayed rather than fatal.
	WaitsForReceive bool
	// ExposesReadSinks says that a READ's destination needs RemoteWrite access, as on iWARP cards.
	ExposesReadSinks bool
	// KeepsUnsignaledData says that a later completion does not free the Data of an unsignaled request. Linux's
	// siw leaves such pages with TCP, and nothing tells it from other iWARP cards.
	KeepsUnsignaledData bool
	Vectors             int
	MaxCQ               int
	MaxSRQ              int // zero without shared receive queues
	MaxQueue            int
	MaxReads            int
}

// Device is a card, or the software provider. Equal devices are the same device.
type Device interface {
	Caps() Caps
	NewDomain() (Domain, error)
	// NewCQ makes a queue whose consumer runs on loop. The provider may call poll there, from a handler of
	// its own, as soon as it has added completions; it never does so during a post.
	NewCQ(loop *reactor.Loop, vector, entries int, poll func()) (CQ, error)
}

// Access says what peers may do to a region. This end may always read and write it.
type Access uint8

// The rights of peers.
const (
	RemoteRead Access = 1 << iota
	RemoteWrite
	// PassThrough lets a software device hand a WRITE with immediate to the consumer, in Completion.Message,
	// instead of copying it to the region. It suits a domain's only region.
	PassThrough
)

// Domain is a protection domain: its QPs reach its regions and no others.
type Domain interface {
	// Register pins off-heap memory. Close the region only after every QP that might be using it.
	Register(memory []byte, access Access) (Region, error)
	NewSRQ(entries int) (SRQ, error)
	Close()
}

// Region is registered memory.
type Region interface {
	LocalKey() uint32
	// Remote returns how a peer addresses the whole region.
	Remote() Remote
	Close()
}

// Local is memory at this end, with the key of its region.
type Local struct {
	Bytes []byte
	Key   uint32
	// Lent memory stays unchanged only until the loop's AfterFlush tasks run. Software devices only.
	Lent bool
	// Given says of Lent memory that its pages will never change, so that the kernel may keep referring to them.
	Given bool
}

// Slice returns a part of the memory.
func (l Local) Slice(from, to int) Local { return Local{l.Bytes[from:to], l.Key, l.Lent, l.Given} }

// Remote is memory as a peer addresses it.
type Remote struct {
	Address uint64
	Key     uint32
	Length  uint32
}

// Op is the kind of a Send.
type Op uint8

// The operations of a send queue.
const (
	OpSend Op = iota
	OpWrite
	OpWriteImmediate // also consumes a receive at the peer
	OpRead
	OpSendInvalidate // also invalidates Remote.Key, which the peer must have offered for that
)

// Send is a work request. Its payload is Inline followed by Data; a READ fills Data.
type Send struct {
	ID        uint64
	Op        Op
	Signaled  bool // READs must be. A completion covers all earlier requests but READs, which siw lets it pass.
	Immediate uint32
	Inline    []byte // copied during the post
	// InlineLast makes the Inline of a WRITE follow its Data.
	InlineLast bool
	Data       Local
	Remote     Remote // its Length is ignored
}

// Completion reports a finished work request. After a failure only ID and QP are meaningful.
type Completion struct {
	ID           uint64
	QP           uint32
	Length       uint32 // of a received message, or of the WRITE that carried an immediate
	Immediate    uint32
	HasImmediate bool
	Written      bool // the receive was consumed by a WRITE with immediate, and its buffer is untouched
	Status       Status
	// Message, if not nil, holds the received bytes in place of the posted buffer. It is valid until the
	// consumer returns to the loop or the provider.
	Message []byte
	// Address is where a WRITE that has passed through in Message was meant to go.
	Address uint64
}

// Status is the outcome of a work request, with the values of enum ibv_wc_status.
type Status uint8

// The outcomes that providers and the engine tell apart.
const (
	Success      Status = 0
	Flushed      Status = 5
	remoteAccess Status = 10
	retryLimit   Status = 12
)

func (s Status) Error() string {
	switch s {
	case Flushed:
		return "the RDMA connection ended"
	case remoteAccess:
		return "the peer refused an RDMA access"
	case retryLimit:
		return "the RDMA peer stopped answering"
	default:
		return fmt.Sprintf("RDMA work request failed with status %d", uint8(s))
	}
}

// CQ is a completion queue. Overfilling one harms every QP on it.
type CQ interface {
	Poll(into []Completion) int
	// Arm makes the next completion wake the loop. It says nothing about those already queued.
	Arm()
	Close()
}

// Receiver is a queue of receive buffers. A posted buffer stays untouched until the running handler returns,
// and is in place before any send leaves that the handler posted after it.
type Receiver interface {
	PostReceive(id uint64, buffer Local)
}

// SRQ is a receive queue that the QPs of one loop share.
type SRQ interface {
	// Start ties the queue to its loop. Call it there, before the first post.
	Start(loop *reactor.Loop)
	Receiver
	Close()
}

// QPConfig describes a queue pair.
type QPConfig struct {
	Loop         *reactor.Loop
	Domain       Domain
	CQ           CQ
	SRQ          SRQ // or nil, for a private queue of ReceiveDepth
	SendDepth    int
	ReceiveDepth int
	// Stopped is called once, on the loop, when the connection has ended for any reason and the QP will
	// take no further buffer from an SRQ.
	Stopped func(cause error)
}

// QP is a queue pair. The poster keeps within its depths. A failed post ends the connection.
type QP interface {
	Number() uint32
	Receiver
	// PostSend queues a request, which leaves when the running handler returns. It does not keep s. A READ
	// beyond the agreed depth waits, and other requests may pass it.
	PostSend(s *Send)
	// Congested reports that lending memory would end in a copy, or in a checksum that reads it.
	Congested() bool
	// Disconnect ends the connection, and Stopped follows.
	Disconnect(cause error)
	// Close destroys the QP, off the loop and after Stopped. Then it touches no posted memory, whether or
	// not the requests have completed.
	Close()
}

// Binder is a QP that can expose any slice to its peer at no cost, on the loop.
type Binder interface {
	Bind(memory []byte, access Access) Remote
	// Unbind revokes the key. If the peer is still using it, the connection ends.
	Unbind(key uint32)
}
