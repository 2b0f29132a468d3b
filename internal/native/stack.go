package native

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/offheap"
)

// stackSize is far more than a card's driver needs. Only the pages that it touches cost anything.
const stackSize = 256 << 10

// Stack runs short C functions for one goroutine at a time, without telling Go's scheduler, which is most of
// the cost of Func.Call. The garbage collector waits for such a function, so it must not block.
type Stack struct{ memory []byte }

// NewStack returns a stack that faults when it overflows.
func NewStack() (Stack, error) {
	memory, err := offheap.Alloc(stackSize)
	if err != nil {
		return Stack{}, err
	}
	if err := unix.Mprotect(memory[:unix.Getpagesize()], unix.PROT_NONE); err != nil {
		offheap.Free(memory)
		return Stack{}, err
	}
	return Stack{memory}, nil
}

// Call runs f, which returns an int. No argument may point into a goroutine's stack.
func (s *Stack) Call(f Func, a, b, c uintptr) int32 {
	return callOnStack(uintptr(unsafe.Pointer(&s.memory[0]))+stackSize, f, a, b, c)
}

// Free ends the stack.
func (s *Stack) Free() { offheap.Free(s.memory) }
