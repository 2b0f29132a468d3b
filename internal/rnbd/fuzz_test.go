package rnbd

import (
	"errors"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/initiator"
)

// FuzzSession sends any three messages on a session with an open device. Each must be answered, and afterwards
// the session must still open and read a volume.
func FuzzSession(f *testing.F) {
	read, open := ioMessage(0, 0, opRead, 4096), openRequest{mode: migration, name: "b"}.encode()
	f.Add(encodeSessionInfo(typeSessionInfo, protocolVersion), open, ioMessage(1, 8, opRead, 4096), uint8(7), uint16(4096))
	f.Add(read, encodeClose(0), read, uint8(5), uint16(4096))
	f.Add(ioMessage(0, 8, opDiscard, 4096), ioMessage(0, 8, opWriteZeroes|flagFUA, 8192), ioMessage(0, 0, opFlush, 0), uint8(0), uint16(0))
	f.Fuzz(func(t *testing.T, first, second, third []byte, asReads uint8, room uint16) {
		_, l := serveAndOpen(t)
		for i, message := range [][]byte{first, second, third} {
			message = slices.Clone(message[:min(len(message), openSize)])
			if len(message) >= closeSize && le.Uint16(message) >= typeIO { // ids are random, so the input's count from the open one
				le.PutUint32(message[headerSize:], le.Uint32(message[headerSize:])+l.device)
			}
			var reply []byte
			if asReads>>i&1 != 0 {
				reply = make([]byte, room)
			}
			err := l.Exchange(t.Context(), message, reply)
			if _, refused := errors.AsType[unix.Errno](err); err != nil && !refused || errors.Is(err, initiator.ErrDisconnected) {
				t.Fatalf("message %d: %v", i, err)
			}
		}
		must(t, l.Exchange(t.Context(), ioMessage(openOther(t, l, readOnly), 0, opRead, 4096), make([]byte, 4096)))
	})
}
