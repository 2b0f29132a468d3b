package native_test

import (
	"bytes"
	"io"
	"runtime"
	"runtime/pprof"
	"testing"
	"unsafe"

	"github.com/millrace-storage/millrace/internal/native"
	"github.com/millrace-storage/millrace/internal/offheap"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// comparer returns C's memcmp, a stack for it, and two halves of memory with their addresses.
func comparer(t testing.TB, size int) (memcmp native.Func, stack native.Stack, memory []byte, first, second uintptr) {
	testbed.Must(t, native.Load("libc.so.6", map[string]*native.Func{"memcmp": &memcmp}))
	stack, err := native.NewStack()
	testbed.Must(t, err)
	memory, err = offheap.Alloc(2 * size)
	testbed.Must(t, err)
	t.Cleanup(func() { stack.Free(); offheap.Free(memory) })
	first = uintptr(unsafe.Pointer(&memory[0]))
	return memcmp, stack, memory, first, first + uintptr(size)
}

// The profiler's and the collector's signals find the goroutine in C, and off its own stack.
func TestStackCallsSurviveSignals(t *testing.T) {
	const size = 1 << 20
	memcmp, stack, memory, first, second := comparer(t, size)
	if pprof.StartCPUProfile(io.Discard) == nil { // or else the test run is being profiled already
		defer pprof.StopCPUProfile()
	}
	collected := make(chan struct{})
	go func() {
		defer close(collected)
		for range 50 {
			runtime.GC()
			runtime.Stack(make([]byte, 1<<16), true)
		}
	}()
	for i := range 5000 {
		memory[size-1], memory[2*size-1] = byte(i%3), 1
		got, want := int(stack.Call(memcmp, first, second, size)), bytes.Compare(memory[size-1:size], memory[2*size-1:])
		if min(max(got, -1), 1) != want {
			t.Fatalf("call %d gave %d, want the sign of %d", i, got, want)
		}
	}
	<-collected
}

func BenchmarkCall(b *testing.B) {
	memcmp, stack, _, first, second := comparer(b, 8)
	b.Run("scheduled", func(b *testing.B) {
		args := []uintptr{first, second, 8}
		for b.Loop() {
			memcmp.Call(args...)
		}
	})
	b.Run("on a stack", func(b *testing.B) {
		for b.Loop() {
			stack.Call(memcmp, first, second, 8)
		}
	})
}
