package torture

import (
	"crypto/sha256"
	"testing"

	"github.com/millrace-storage/millrace/internal/testbed"
)

func TestEveryWayLeavesTheSameBytes(t *testing.T) {
	outcomes := map[[sha256.Size]byte][]string{}
	for i, scheme := range allSchemes(t) {
		for j, backEnd := range backEnds() {
			for k, mode := range modes {
				// The brief run has every pair of the three, or nearly, and the long one every triple.
				if isNFS(scheme) && !backEnd.isFile || !*long && !isNFS(scheme) && !*ceph && (i+j)%len(modes) != k {
					continue
				}
				t.Run(scheme+"/"+backEnd.name+"/"+mode.name, func(t *testing.T) {
					if *card == "" && !*ceph { // their libraries keep descriptors
						leaveNothing(t)
					}
					v, contents := backEnd.create(t, scheme)
					config := configFor(v)
					config.Engine = mode.engine
					server := testbed.Serve(t, config)
					h := newHost().connect(t, urlOf(server, scheme, v.Name), mode)
					testbed.Must(t, h.play(amount(25, 500)))
					testbed.Must(t, h.settle())
					stored, err := contents()
					testbed.Must(t, err)
					testbed.Must(t, h.model.read(0, stored))
					outcomes[sha256.Sum256(stored)] = append(outcomes[sha256.Sum256(stored)], t.Name())
					testbed.Must(t, h.device.Close())
					mustFreeBuffers(t, server)
				})
			}
		}
	}
	for digest, ways := range outcomes {
		if t.Logf("%d ways left %.8x", len(ways), digest); len(outcomes) > 1 {
			t.Errorf("they disagree: %s", ways)
		}
	}
}
