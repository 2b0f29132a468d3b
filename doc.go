// Package millrace serves and consumes storage over Linux's RDMA storage protocols and their TCP bindings.
//
// [Serve] exports files, block devices, memory, or any [volume.Volume]. [Open] connects to a volume by its
// URL, and returns a [Device], which is an io.ReaderAt and io.WriterAt; its [Queue]s keep many requests in
// flight without allocating.
//
// RDMA runs in software, over TCP sockets, unless the program also imports the package for cards:
//
//	import _ "github.com/millrace-storage/millrace/hardware"
package millrace
