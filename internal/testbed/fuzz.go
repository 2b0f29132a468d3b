package testbed

import (
	"bytes"
	"encoding/binary"
	"strings"
	"testing"
	"time"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/rdma"
)

// Script joins messages into one input for a fuzz target.
func Script(messages ...[]byte) (script []byte) {
	for _, message := range messages {
		script = append(binary.BigEndian.AppendUint16(script, uint16(len(message))), message...)
	}
	return script
}

// Messages splits any input into at most 32 messages, as the reverse of Script.
func Messages(script []byte) (messages [][]byte) {
	for len(script) > 2 && len(messages) < 32 {
		end := min(2+int(binary.BigEndian.Uint16(script)), len(script))
		messages, script = append(messages, script[2:end]), script[end:]
	}
	return messages
}

// Play sends messages, and leaves a moment for an answer to each. No outcome may depend on that moment.
func (p *Peer) Play(messages [][]byte) {
	for _, message := range messages {
		p.Send(message)
		select {
		case <-p.messages:
		case <-time.After(3 * time.Millisecond):
		}
	}
}

// Memory stands, in big-endian messages, for the memory that FuzzRDMATarget exposes.
var Memory = rdma.Remote{Key: 0x4b455921, Address: 0x4144445245535321, Length: 64 << 10}

// FuzzRDMATarget plays any script to a server, and then a message that is too short for any protocol. The server
// must hang up, and keep nothing. Pairs of strings name further stand-ins and what replaces them.
func FuzzRDMATarget(f *testing.F, server *millrace.Server, serverURL string, standIns ...string) {
	e, route, be := NewEngine(f), RouteTo(f, serverURL), binary.BigEndian
	f.Fuzz(func(t *testing.T, privateData, script []byte) {
		if p, err := DialRDMA(t, e, route, privateData); err == nil {
			memory := p.Expose(make([]byte, Memory.Length))
			script = []byte(strings.NewReplacer(standIns...).Replace(string(script)))
			script = bytes.ReplaceAll(script, be.AppendUint32(nil, Memory.Key), be.AppendUint32(nil, memory.Key))
			script = bytes.ReplaceAll(script, be.AppendUint64(nil, Memory.Address), be.AppendUint64(nil, memory.Address))
			p.Play(append(Messages(script), []byte{0}))
			p.AwaitEnd(t)
		}
		AwaitIdle(t, server)
	})
}
