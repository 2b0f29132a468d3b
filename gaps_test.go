package millrace_test

import (
	"os"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

func TestWhatIsMissingAtStartHoldsUpNothingAndIsServedLater(t *testing.T) {
	onEveryProtocol(t, func(t *testing.T, scheme string) {
		late := fileVolume(t, scheme, "late", "")
		testbed.Must(t, os.Rename(late.Source, late.Source+".away"))
		r := serveReloadable(t, millrace.Config{
			Listen: []string{"127.0.0.1", "absent0"}, Allow: []string{"127.0.0.1"}, Patient: true,
			Volumes: []millrace.Volume{late, fileVolume(t, scheme, "present", "")},
		})
		mustHold(t, testbed.Open(t, fileURL(r.Server, scheme, "present")), make([]byte, 512), 0)
		if gaps := r.Status().Gaps; len(gaps) != 2 {
			t.Errorf("gaps: %v", gaps)
		}
		testbed.Must(t, os.Rename(late.Source+".away", late.Source))
		_, err := r.Reload(t.Context(), r.config) // TestReloadFillsGaps waits for the retry instead
		testbed.Must(t, err)
		mustHold(t, testbed.Open(t, fileURL(r.Server, scheme, "late")), make([]byte, 512), 0)
	})
}
