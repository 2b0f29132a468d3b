package doctor

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/millrace-storage/millrace/internal/testbed"
)

func TestFindingsSayWhatToChange(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	testbed.Must(t, err)
	defer taken.Close()
	class := t.TempDir()
	testbed.Must(t, os.MkdirAll(filepath.Join(class, "mlx5_0/ports/1"), 0o700))
	testbed.Must(t, os.WriteFile(filepath.Join(class, "mlx5_0/ports/1/state"), []byte("1: DOWN\n"), 0o600))
	down, _ := cards(class)
	for _, c := range []struct {
		got     Finding
		verdict Verdict
		says    string
	}{
		{Port("nvme", taken.Addr().(*net.TCPAddr).AddrPort()), Problem, "--port nvme=N"},
		{lockedMemory(8<<20, false, true), Problem, "LimitMEMLOCK"},
		{lockedMemory(8<<20, false, false), OK, "only with a card"},
		{lockedMemory(8<<20, true, true), OK, "root"},
		{descriptors(1024), Note, "LimitNOFILE"},
		{Source(filepath.Join(class, "absent"), false), Problem, "create it"},
		{down[0], Note, "mlx5_0 port 1"},
	} {
		if c.got.Verdict != c.verdict || !strings.Contains(c.got.Detail+c.got.Remedy, c.says) {
			t.Errorf("got %+v, want %s with %q", c.got, c.verdict, c.says)
		}
	}
}
