package offheap

import "runtime"

// Copy is copy for mapped files. It reports false after the fault that one raises once it has been truncated.
// The goroutine must have called debug.SetPanicOnFault, as a loop's has.
func Copy(to, from []byte) (done bool) {
	defer func() { done = recover() == nil }()
	copy(to, from)
	return true
}

// Touch reads a mapped file's pages ahead of a write, and reports a fault as Copy does. Linux maps sixteen pages
// when one is first read, but only that one when it is first written.
func Touch(memory []byte) (done bool) {
	defer func() { done = recover() == nil }()
	runtime.KeepAlive(Sample(memory, 16<<10))
	return true
}

// Sample reads one byte in every stride. The caller keeps the result alive, so that the reads happen.
func Sample(memory []byte, stride int) (sum byte) {
	for at := 0; at < len(memory); at += stride {
		sum |= memory[at]
	}
	return sum
}
