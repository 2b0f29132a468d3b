package rnbd

import (
	"net/url"
	"strings"
	"testing"
)

func TestMapStrings(t *testing.T) {
	const least = "sessname=s device_path=/dev/a path=ip:192.0.2.1"
	for text, want := range map[string]string{
		least: "rnbd://192.0.2.1:1234/dev/a?sessname=s",
		"sessname=s path=ip:2001:db8::1,ip:2001:db8::2 path=ip:192.0.2.1@ip:192.0.2.2 device_path=a?b dest_port=7 access_mode=ro nr_poll_queues=-1\n": "rnbd://[2001:db8::2]:7/a%3Fb?access_mode=ro&nr_poll_queues=-1&path=192.0.2.1%2C192.0.2.2%3A7&sessname=s&source=2001%3Adb8%3A%3A1",
	} {
		if got, err := URLOf(text); got != want {
			t.Errorf("%q gives %q (%v), want %q", text, got, err, want)
		}
	}
	for text, want := range map[string]string{
		least + " colour=red": `unknown option "colour"`, least + " sessname=t": "twice", least + " access_mode": "needs a value",
		least + " dest_port=70000": "dest_port", least + " path=gid:fe80::1": "gid:", least + " path=192.0.2.9": "ip:",
		"sessname=s path=ip:192.0.2.1": "device_path is missing",
	} {
		if _, err := URLOf(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v, want %q", text, err, want)
		}
	}
}

func FuzzMapString(f *testing.F) {
	f.Add("sessname=s device_path=a path=ip:192.0.2.1,ip:192.0.2.2 dest_port=1")
	f.Fuzz(func(t *testing.T, text string) {
		got, err := URLOf(text)
		if u, broken := url.Parse(got); err == nil && broken == nil && (u.Scheme != "rnbd" || u.Port() == "" || u.Fragment != "") {
			t.Errorf("%q gives %q", text, got)
		}
	})
}

func FuzzDecode(f *testing.F) {
	reply := openReply{Type: typeOpenReply, BlockSize: 512}
	if len(reply.encode()) != openReplySize {
		f.Fatalf("an open reply has %d bytes", len(reply.encode()))
	}
	for _, seed := range [][]byte{openRequest{migration, "disk", true}.encode(), reply.encode()} {
		for n := range len(seed) + 1 {
			f.Add(seed[:n])
		}
	}
	f.Fuzz(func(t *testing.T, p []byte) {
		if r, ok := decodeOpenRequest(p); ok {
			if again, _ := decodeOpenRequest(r.encode()); again != r {
				t.Errorf("%+v became %+v", r, again)
			}
		}
		if r, ok := decodeOpenReply(p); ok && int64(r.Sectors<<sectorShift) < 0 {
			t.Errorf("%d sectors overflow", r.Sectors)
		}
		if r, ok := decodeIORequest(p); ok {
			var again [ioSize]byte
			if r.encode(&again); string(again[headerSize:minIOSize]) != string(p[headerSize:minIOSize]) {
				t.Errorf("%+v does not encode as it came", r)
			}
		}
	})
}
