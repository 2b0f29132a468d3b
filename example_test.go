package millrace_test

import (
	"context"
	"fmt"
	"log"

	"github.com/millrace-storage/millrace"
)

// slice is a volume of one's own: these four methods are all that it needs.
type slice []byte

func (s slice) ReadAt(p []byte, offset int64) (int, error)  { return copy(p, s[offset:]), nil }
func (s slice) WriteAt(p []byte, offset int64) (int, error) { return copy(s[offset:], p), nil }
func (s slice) Size() int64                                 { return int64(len(s)) }
func (s slice) Flush() error                                { return nil }

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// Serve a Go type, and use it over NVMe/RDMA.
func Example() {
	ctx := context.Background()
	server, err := millrace.Serve(ctx, millrace.Config{
		Volumes:   []millrace.Volume{{Name: "disk", Backend: make(slice, 1<<20)}},
		Protocols: []string{"nvme"},
		Ports:     map[string]int{"nvme": 0}, // any free port
		Name:      "example",
	})
	check(err)
	defer server.Close(ctx)

	device, err := millrace.Open(ctx, server.URL("nvme+rdma", "disk"))
	check(err)
	defer device.Close()
	_, err = device.WriteAt([]byte("hello"), 1000)
	check(err)

	text := make([]byte, 5)
	_, err = device.ReadAt(text, 1000)
	check(err)
	fmt.Println(string(text), device.Size())
	// Output: hello 1048576
}

// Keep many reads in flight on a queue that never sleeps.
func ExampleDevice_PollQueue() {
	ctx := context.Background()
	server, err := millrace.Serve(ctx, millrace.Config{
		Volumes: []millrace.Volume{{Source: "mem:64M"}}, Protocols: []string{"nvme"}, Ports: map[string]int{"nvme": 0}, Name: "example",
	})
	check(err)
	defer server.Close(ctx)

	device, err := millrace.Open(ctx, server.URL("nvme+rdma", "mem")+"?nr_poll_queues=1")
	check(err)
	defer device.Close()
	queue, err := device.PollQueue(0)
	check(err)

	for i := range int64(32) {
		queue.Submit(&millrace.Request{Op: millrace.Read, Offset: i * 4096, Data: make([]byte, 4096)})
	}
	total := 0
	for done := make([]*millrace.Request, 32); queue.Outstanding() > 0; {
		n, err := queue.Wait(ctx, done)
		check(err)
		for _, r := range done[:n] {
			check(r.Err)
			total += len(r.Data)
		}
	}
	fmt.Println(total)
	// Output: 131072
}

// Add, grow and remove a volume while serving.
func ExampleServer_Add() {
	ctx := context.Background()
	server, err := millrace.Serve(ctx, millrace.Config{Protocols: []string{"nvme"}, Ports: map[string]int{"nvme": 0}, Name: "example"})
	check(err)
	defer server.Close(ctx)

	check(server.Add(ctx, millrace.Volume{Name: "scratch", Source: "mem:1M"}))
	check(server.Resize("scratch", 2<<20))
	device, err := millrace.Open(ctx, server.URL("nvme+tcp", "scratch"))
	check(err)
	fmt.Println(device.Size())
	check(device.Close())
	check(server.Remove(ctx, "scratch"))
	// Output: 2097152
}
