package millrace

import (
	"errors"
	"fmt"
	"io"

	"github.com/millrace-storage/millrace/internal/nvme/dhchap"
)

// Secrets is what hosts must prove that they know, and what the server proves in return. A volume that has
// any is closed to every protocol that has none. Printing, logging or encoding it never shows its contents.
type Secrets struct {
	// CHAPUser and CHAPSecret authenticate iSCSI and iSER initiators.
	CHAPUser, CHAPSecret string
	// MutualCHAPUser and MutualCHAPSecret authenticate the server to them.
	MutualCHAPUser, MutualCHAPSecret string
	// NVMeHostKey authenticates NVMe hosts, and NVMeControllerKey the server to them. Both are in nvme-cli's
	// format, DHHC-1:...
	NVMeHostKey, NVMeControllerKey string
}

// String says only whether there are any.
func (s Secrets) String() string {
	if s == (Secrets{}) {
		return "(none)"
	}
	return "(hidden)"
}

// Format prints String, whatever the verb.
func (s Secrets) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, s.String()) }

// MarshalText gives String to JSON and log encoders.
func (s Secrets) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// check finds secrets with which no host could ever get in.
func (s Secrets) check() error {
	for _, key := range [][2]string{{"nvme_host_key", s.NVMeHostKey}, {"nvme_controller_key", s.NVMeControllerKey}} {
		if _, err := dhchap.ParseKey(key[1]); err != nil {
			return blame(fmt.Errorf("cannot use %s: %w", key[0], err), key[0])
		}
	}
	for _, pair := range []struct{ key, value, needs, other string }{
		{"nvme_controller_key", s.NVMeControllerKey, "nvme_host_key", s.NVMeHostKey},
		{"chap_user", s.CHAPUser, "chap_secret", s.CHAPSecret},
		{"chap_secret", s.CHAPSecret, "chap_user", s.CHAPUser},
		{"mutual_chap_user", s.MutualCHAPUser, "mutual_chap_secret", s.MutualCHAPSecret},
		{"mutual_chap_secret", s.MutualCHAPSecret, "mutual_chap_user", s.MutualCHAPUser},
		{"mutual_chap_secret", s.MutualCHAPSecret, "chap_secret", s.CHAPSecret},
	} {
		if pair.value != "" && pair.other == "" {
			return blame(fmt.Errorf("%s needs %s too", pair.key, pair.needs), pair.key)
		}
	}
	if s.MutualCHAPSecret != "" && s.MutualCHAPSecret == s.CHAPSecret { // RFC 7143 section 9.2.1
		return blame(errors.New("mutual_chap_secret must differ from chap_secret"), "mutual_chap_secret")
	}
	return nil
}
