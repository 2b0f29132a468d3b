package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/millrace-storage/millrace/internal/testbed"
)

func TestAGapIsReportedAndRetriedAndItsFileIsLeftAlone(t *testing.T) {
	const text = "protocols = ['nvme']\nports.nvme = 0\n[[volume]]\nsource = 'late.img' # not there yet\n[[volume]]\nsource = 'mem:1M'\n"
	dir := t.TempDir()
	path := filepath.Join(dir, "millrace.toml")
	testbed.Must(t, os.WriteFile(path, []byte(text), 0o600))
	ended := make(chan error, 1)
	go func() {
		_, err := operate(t.Context(), "serve", "--config", path, "--state-dir", dir)
		ended <- err
	}()
	t.Cleanup(func() {
		testbed.Must(t, <-ended)
		if now, err := os.ReadFile(path); string(now) != text {
			t.Errorf("the file now holds %q: %v", now, err)
		}
	})
	await := func(volumes, gaps int) {
		testbed.Eventually(t, "status shows it", func() bool {
			var r report
			out, err := operate(t.Context(), "status", "--json", "--state-dir", dir)
			return err == nil && json.Unmarshal([]byte(out), &r) == nil && len(r.Volumes) == volumes && len(r.Gaps) == gaps
		})
	}
	await(1, 1)
	testbed.Must(t, os.Rename(testbed.SparseFile(t, dir, 1<<20), filepath.Join(dir, "late.img")))
	await(2, 0)
}
