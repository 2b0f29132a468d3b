// Package native calls C libraries that are loaded at run time.
package native

import (
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// Func is a C function that takes integers and pointers.
type Func uintptr

// Load looks up functions by name. Each goes to a *Func, or to a pointer to a Go function variable, which takes
// strings and slices too but is called through reflection.
func Load[T any](library string, functions map[string]T) error {
	handle, err := purego.Dlopen(library, purego.RTLD_NOW|purego.RTLD_GLOBAL)
	if err != nil {
		return fmt.Errorf("cannot load %s (%w)", library, err)
	}
	for name, into := range functions {
		address, err := purego.Dlsym(handle, name)
		if err != nil {
			return fmt.Errorf("%s lacks %s", library, name)
		}
		if f, raw := any(into).(*Func); raw {
			*f = Func(address)
		} else {
			purego.RegisterFunc(into, address)
		}
	}
	return nil
}

var errnoLocation = sync.OnceValue(func() Func {
	address, err := purego.Dlsym(purego.RTLD_DEFAULT, "__errno_location")
	if err != nil {
		panic(err) // this package links the C library
	}
	return Func(address)
})

// Pointer returns the C pointer in a result.
func Pointer[T any](result uintptr) *T { return *(**T)(unsafe.Pointer(&result)) }

// Call returns the result alone. It allocates nothing if args is an existing slice.
//
//go:uintptrescapes
func (f Func) Call(args ...uintptr) uintptr {
	result, _, _ := purego.SyscallN(uintptr(f), args...)
	return result
}

func (f Func) callWithErrno(args []uintptr) (uintptr, unix.Errno) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	errno := Pointer[int32](errnoLocation().Call())
	*errno = 0
	result := f.Call(args...)
	return result, unix.Errno(*errno)
}

// Create calls a function that returns a pointer, or null and errno.
//
//go:uintptrescapes
func (f Func) Create(args ...uintptr) (uintptr, error) {
	result, errno := f.callWithErrno(args)
	switch {
	case result != 0:
		return result, nil
	case errno == 0:
		return 0, unix.EIO
	}
	return 0, errno
}

// Check calls a function that returns zero, or else an error number, or -1 and errno.
//
//go:uintptrescapes
func (f Func) Check(args ...uintptr) error {
	result, errno := f.callWithErrno(args)
	switch status := int32(result); {
	case status == 0:
		return nil
	case status == -1 && errno != 0:
		return errno
	default:
		return unix.Errno(max(status, -status))
	}
}
