package folder

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-storage/millrace/internal/nfs"
	"github.com/millrace-storage/millrace/internal/reactor"
)

// missingFor is how long a failed search is believed, at least. The file may have left the export only for a while.
const missingFor = 3 * time.Second

// searcher looks for an inode number in folder listings, and remembers what it passes, so that after a restart
// one search serves many handles.
type searcher struct {
	*Folder
	inode  uint64
	buffer []byte
	// unsettled says that a folder changed during the search, so that the file may have slipped past.
	unsettled bool
	started   int64
}

func (f *Folder) search(id identity) (*Node, error) {
	f.moving.Lock()
	defer f.moving.Unlock()
	s := searcher{Folder: f, inode: id.inode, buffer: make([]byte, 64<<10), unsettled: true}
	whole := false // the last scan went through every folder
	for attempt, began := 0, reactor.Clock(); ; attempt++ {
		if n, err := f.revisit(id); !errors.Is(err, errElsewhere) {
			return n, err
		}
		var found bool
		var err error
		switch {
		case f.places.isMissing(id):
			return nil, nfs.Stale
		case attempt == 0:
			if names, _, known := f.places.path(f.places.hint(id.inode), f.rootID.inode); known {
				_, err = s.scan(names, false)
			}
		case attempt > 4 || !s.unsettled:
			now := reactor.Clock()
			until := now + max(missingFor, 4*(now-began))
			if f.places.markMissing(id, until); whole {
				f.places.trustCensus(until)
			}
			return nil, nfs.Stale
		default:
			if attempt == 1 {
				f.places.beginCensus()
			}
			s.unsettled, s.started = false, time.Now().Add(-20*time.Millisecond).UnixNano() // file times are coarse
			found, err = s.scan(nil, true)
			s.unsettled, whole = s.unsettled || found, !found
		}
		if err != nil {
			return nil, err
		}
	}
}

// scan searches the folder at a path and, with deep, those below it.
func (s *searcher) scan(names []string, deep bool) (bool, error) {
	inode, below, found, err := s.scanOne(names)
	if found || !deep || err != nil {
		return found, err
	}
	for _, entry := range below {
		if found, err := s.scan(append(names, entry.Name), true); found || err != nil {
			s.places.note(entry.FileID, place{inode, entry.Name}, true, false)
			return found, err
		}
	}
	return false, nil
}

// scanOne lists one folder, and returns its inode number and the folders in it.
func (s *searcher) scanOne(names []string) (inode uint64, below []Entry, found bool, err error) {
	fd, err := s.openPath(names, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		if errors.Is(asElsewhere(err), errElsewhere) {
			s.unsettled, err = s.unsettled || is(err, unix.ENOENT), nil
		}
		return 0, nil, false, err
	}
	defer unix.Close(fd)
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil || st.Dev != s.device {
		return 0, nil, false, err
	}
	s.unsettled = s.unsettled || st.Ctim.Nano() >= s.started
	neighbours := 4096 // those that follow the file are likely to be asked for next
	err = readEntries(fd, s.buffer, func(e *Entry) bool {
		if isDots(e.Name) {
			return true
		}
		var child unix.Stat_t
		if e.kind == unix.DT_UNKNOWN && unix.Fstatat(fd, e.Name, &child, unix.AT_SYMLINK_NOFOLLOW) == nil {
			e.kind = uint8(child.Mode >> 12)
		}
		if found = found || e.FileID == s.inode; found {
			neighbours--
		} else if e.kind == unix.DT_DIR {
			below = append(below, Entry{Name: e.Name, FileID: e.FileID})
		}
		s.places.note(e.FileID, place{st.Ino, e.Name}, e.kind == unix.DT_DIR, !found)
		return neighbours > 0
	})
	if is(err, unix.ENOENT) { // the folder was removed meanwhile
		err = nil
	}
	return st.Ino, below, found, err
}
