package folder

import "testing"

// InterceptSyncs has before run ahead of each sync, whose error is then the sync's. Call it before a folder is open.
func InterceptSyncs(t *testing.T, before func() error) {
	usual := fsync
	fsync = func(fd int) error {
		if err := before(); err != nil {
			return err
		}
		return usual(fd)
	}
	t.Cleanup(func() { fsync = usual })
}
