package native

func callOnStack(top uintptr, f Func, a, b, c uintptr) int32
