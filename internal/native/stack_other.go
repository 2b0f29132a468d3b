//go:build !amd64

package native

import "unsafe"

// callOnStack takes the ordinary way where no assembly has been tested. The stack only holds the arguments, which
// saves allocating them.
func callOnStack(top uintptr, f Func, a, b, c uintptr) int32 {
	args := Pointer[[3]uintptr](top - unsafe.Sizeof([3]uintptr{}))
	*args = [3]uintptr{a, b, c}
	return int32(f.Call(args[:]...))
}
