package volume_test

import (
	"errors"
	"io"
	"testing"

	"github.com/millrace-storage/millrace/volume"
)

// halfWriter breaks io.WriterAt's rule that a short write has an error.
type halfWriter struct{}

func (halfWriter) WriteAt(p []byte, _ int64) (int, error) { return (len(p) + 1) / 2, nil }

func TestFillReportsAShortWriteRatherThanShiftItsPattern(t *testing.T) {
	if err := volume.Fill(halfWriter{}, 0, 3, []byte("abc")); !errors.Is(err, io.ErrShortWrite) {
		t.Errorf("got %v", err)
	}
}
