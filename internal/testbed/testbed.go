// Package testbed runs whole servers and clients on loopback, for tests.
package testbed

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/millrace-storage/millrace"
)

// Patience bounds anything that a test waits for. It is long enough for an overloaded machine.
const Patience = time.Minute

// FreePorts makes every protocol pick free ports.
func FreePorts() map[string]int {
	ports := map[string]int{}
	for _, name := range millrace.Protocols() {
		ports[name] = 0
	}
	return ports
}

// Serve starts a server that ends with the test. Unless config says otherwise it has free ports, two
// vectors, the name "test", and a state folder of its own.
func Serve(tb testing.TB, config millrace.Config) *millrace.Server {
	tb.Helper()
	if config.Ports == nil {
		config.Ports = FreePorts()
	}
	if config.StateDir == "" {
		config.StateDir = tb.TempDir()
	}
	if config.Name == "" {
		config.Name = "test"
	}
	if config.Engine.Vectors == 0 {
		config.Engine.Vectors = 2
	}
	if config.Logger == nil {
		config.Logger = slog.New(slog.NewTextHandler(tb.Output(), nil))
	}
	server, err := millrace.Serve(context.Background(), config)
	Must(tb, err)
	tb.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), Patience)
		defer cancel()
		if err := server.Close(ctx); err != nil {
			tb.Errorf("closing the server: %v", err)
		}
	})
	return server
}

// Open opens a device that is closed with the test.
func Open(tb testing.TB, url string) *millrace.Device {
	tb.Helper()
	device, err := millrace.Open(context.Background(), url)
	Must(tb, err)
	tb.Cleanup(func() { _ = device.Close() })
	return device
}

// Must ends the test on an error.
func Must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// Eventually waits until a condition holds.
func Eventually(tb testing.TB, what string, holds func() bool) {
	tb.Helper()
	for deadline := time.Now().Add(Patience); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			tb.Fatalf("timed out waiting until %s", what)
		}
	}
}

// Bytes returns n bytes that depend only on seed.
func Bytes(seed uint64, n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16), byte(seed >> 24)}).Read(data) // never fails
	return data
}

// SparseFile makes an empty file in dir, or in the usual temporary folder, that is removed with the test.
func SparseFile(tb testing.TB, dir string, size int64) string {
	tb.Helper()
	f, err := os.CreateTemp(dir, "millrace-test-*.img")
	Must(tb, err)
	tb.Cleanup(func() { _ = os.Remove(f.Name()) })
	Must(tb, errors.Join(f.Truncate(size), f.Close()))
	return f.Name()
}
