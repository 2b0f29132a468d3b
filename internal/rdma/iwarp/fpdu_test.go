package iwarp

import "testing"

func TestAPeersFaultIsNamed(t *testing.T) {
	for sent, want := range map[fault]string{
		0x1202: "iWARP: a request for which there was no room",
		0x2102: "iWARP: a request for which there was no room", // as siw sends it
		0x2002: "iWARP: a CRC mismatch",
		0x0202: "iWARP: a CRC mismatch", // as siw sends it
		0x12ff: "iWARP: error 0x12ff",
	} {
		if got := sent.Error(); got != want {
			t.Errorf("%#04x reads %q, not %q", uint16(sent), got, want)
		}
	}
}
