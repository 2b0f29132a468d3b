package millrace

import (
	"fmt"
	"io"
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
