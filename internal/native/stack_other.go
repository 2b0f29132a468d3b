//go:build !amd64

package native

import "sync"

var arguments = sync.Pool{New: func() any { return new([3]uintptr) }}

// callOnStack takes the ordinary way where no assembly has been tested.
func callOnStack(_ uintptr, f Func, a, b, c uintptr) int32 {
	args := arguments.Get().(*[3]uintptr)
	defer arguments.Put(args)
	*args = [3]uintptr{a, b, c}
	return int32(f.Call(args[:]...))
}
