package iscsi

import (
	"slices"
	"testing"
)

func FuzzText(f *testing.F) {
	f.Add([]byte("MaxBurstLength=0x200\x00HeaderDigest=X,CRC32C\x00CHAP_I=7\x00CHAP_C=0bAQI=\x00CHAP_R=0x1\x00"), true)
	f.Fuzz(func(t *testing.T, data []byte, rdma bool) {
		text, err := ParseText(data)
		if err != nil {
			return
		}
		if again, err := ParseText(text.Bytes()); err != nil || !slices.Equal(again, text) {
			t.Fatalf("%q became %q (%v)", text, again, err)
		}
		p := NewParams(rdma, true)
		for _, pair := range text {
			_, _ = p.Negotiate(pair.Key, pair.Value)
		}
		if min(p.FirstBurst, p.MaxBurst, p.PeerSegment) < 512 || p.FirstBurst > MaxSegment || rdma && (p.HeaderDigest || p.DataDigest) {
			t.Fatalf("%q settles %+v", text, p)
		}
		if c, err := ParseChallenge(MD5, text); err == nil && c.AnsweredBy(Credentials{"user", "unguessable"}, text) {
			t.Fatal("a guess passed")
		}
	})
}

func FuzzISER(f *testing.F) {
	var w ISER
	f.Add(append(w.Encode(&Header{OpCommand}, 2, Buffer{Read: true}), 1, 2))
	f.Fuzz(func(t *testing.T, message []byte) {
		if h, data, _, err := ParseISER(message); err == nil && len(data) != h.DataLength() {
			t.Fatalf("%d bytes of data for a length of %d", len(data), h.DataLength())
		}
	})
}
