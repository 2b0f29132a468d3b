package dhchap

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/big"
	"strings"
	"testing"
)

// counting is what nvme gen-dhchap-key prints for the secret 00 01 02 ... 1f.
const counting = "DHHC-1:00:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:"

func TestParseKey(t *testing.T) {
	for _, text := range []string{counting, counting + "\r\n", strings.TrimSuffix(counting, ":")} {
		if key, err := ParseKey(text); err != nil || len(key.secret) != 32 || key.secret[31] != 31 {
			t.Fatalf("%q: %v", text, err)
		} else if printed := fmt.Sprintf("%v %+v %#v %x", key, *key, key, key); printed != "(key) (key) (key) (key)" {
			t.Errorf("a key printed as %s", printed)
		}
	}
	for text, cause := range map[string]string{
		"hunter2": "not of the form",
		strings.Replace(counting, ":00:", ":04:", 1):  "its hash",
		strings.Replace(counting, "AAEC", "", 1):      "32, 48 or 64",
		strings.Replace(counting, "AAEC", "AAED", 1):  "checksum",
		strings.Replace(counting, "DHHC-1", "DH", 1):  "not of the form",
		strings.Replace(counting, "AAEC", "AA!C", 1):  "base64",
		strings.Replace(counting, ":00:", ":00::", 1): "not of the form",
	} {
		if _, err := ParseKey(text); err == nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), text[len(text)-6:]) {
			t.Errorf("%q: got %v, want %q and none of the text", text, err, cause)
		}
	}
}

// The digests are those of the primes in OpenSSL.
func TestGroupsAreRFC7919s(t *testing.T) {
	for id, digest := range map[uint8]string{
		1: "9cd3b7f336872f46c09428d1bbc19877a4d440512cda8d1c1cf0cd6e33698966",
		2: "0eaf67db3a839156d5013494a5318a772b5697d270d721f37f092efc69ea5a17",
		3: "4648414224ac881b3d0dc59b466f96d06a558278776807797ecf1f66ff397b3e",
		4: "227ac9066b3ddd9e193670cda2388fa884f65ba0cf98b742d1fe77a6687c79c7",
		5: "770b14efaf6f049929c523113b3fa99a8d11dab1b18af3609590122075d19833",
	} {
		if got := fmt.Sprintf("%x", sha256.Sum256(groups[id]().Bytes())); got != digest {
			t.Errorf("group %d has the digest %s", id, got)
		}
	}
}

func TestValuesThatForceTheSecretAreRefused(t *testing.T) {
	a, _ := newAgreement(1)
	for _, value := range [][]byte{nil, {0}, {1}, new(big.Int).Sub(a.prime, one).Bytes(), a.prime.Bytes()} {
		if _, ok := a.secret(value); ok {
			t.Errorf("%x was accepted", value)
		}
	}
}

// wire joins a host to a controller. It passes every message, either way, through alter.
type wire struct {
	parties    Parties
	controller Controller
	alter      func([]byte) []byte
	answer     []byte
	admitted   bool
	refusal    error
}

func (w *wire) Send(message []byte) error {
	if w.refusal == nil {
		w.answer, w.admitted, w.refusal = w.controller.Step(w.parties, w.alter(message))
	}
	return nil
}

func (w *wire) Receive() ([]byte, error) { return w.alter(w.answer), nil }

func newWire(p Parties) *wire { return &wire{parties: p, alter: bytes.Clone} }

func keyOf(fill, transform uint8) *Key { return &Key{bytes.Repeat([]byte{fill}, 32), transform} }

var (
	oneWay = Parties{HostNQN: "nqn.host", SubsystemNQN: "nqn.subsystem", HostKey: keyOf(1, 2)}
	mutual = Parties{HostNQN: "nqn.host", SubsystemNQN: "nqn.subsystem", HostKey: keyOf(1, 2), ControllerKey: keyOf(2, 0)}
)

func TestEveryHashAndGroup(t *testing.T) {
	for _, group := range preferredGroups {
		for _, parties := range []Parties{oneWay, mutual} {
			w := newWire(mutual)
			if err := newHost(w, parties).run([]uint8{1 + group%3}, []uint8{group}); err != nil || !w.admitted {
				t.Errorf("group %d: the host got %v, the controller %v", group, err, w.refusal)
			}
		}
	}
}

func TestWrongPartiesGetNowhere(t *testing.T) {
	for name, change := range map[string]func(host, controller *Parties){
		"host key":          func(h, _ *Parties) { h.HostKey = keyOf(3, 2) },
		"transform":         func(h, _ *Parties) { h.HostKey = keyOf(1, 0) },
		"controller key":    func(_, c *Parties) { c.ControllerKey = keyOf(3, 0) },
		"no controller key": func(_, c *Parties) { c.ControllerKey = nil },
		"host NQN":          func(h, _ *Parties) { h.HostNQN += "2" },
		"subsystem NQN":     func(h, _ *Parties) { h.SubsystemNQN += "2" },
	} {
		host, w := mutual, newWire(mutual)
		change(&host, &w.parties)
		if err := Authenticate(w, host); !errors.Is(err, WrongKey) || !errors.Is(w.refusal, WrongKey) || w.admitted {
			t.Errorf("%s: the host got %v, the controller %v", name, err, w.refusal)
		}
	}
}

func TestAControllerCannotSkipItsProof(t *testing.T) {
	w := newWire(mutual)
	w.alter = func(p []byte) []byte {
		if kind(le.Uint16(p)) == kindSuccess1 {
			p[8] = 0
		}
		return p
	}
	if err := Authenticate(w, mutual); !errors.Is(err, WrongKey) {
		t.Fatal(err)
	}
}

// record returns the five messages of a mutual exchange without Diffie-Hellman.
func record(tb testing.TB) (messages [][]byte) {
	w := newWire(mutual)
	w.alter = func(p []byte) []byte { messages = append(messages, p); return p }
	if err := newHost(w, mutual).run([]uint8{1}, []uint8{nullGroup}); err != nil || len(messages) != 5 {
		tb.Fatal(err, len(messages))
	}
	return messages
}

func TestRecordedMessagesAdmitNobody(t *testing.T) {
	m := record(t)
	for _, order := range [][]int{{0, 2, 4}, {0, 4}, {4}, {2, 4}, {0, 1, 3, 4}} {
		var c Controller
		for _, i := range order {
			if _, done, _ := c.Step(mutual, m[i]); done {
				t.Errorf("the messages %v were admitted", order)
			}
		}
	}
}

func TestCutMessagesAreRefused(t *testing.T) {
	for _, whole := range record(t)[:4] {
		for size := range whole {
			if _, err := decode(whole[:size]); !errors.Is(err, badPayload) {
				t.Fatalf("%d bytes of %x: %v", size, whole, err)
			}
		}
	}
}

func FuzzController(f *testing.F) {
	m := record(f)
	f.Add(m[0], m[2], m[4])
	f.Fuzz(func(t *testing.T, first, second, third []byte) {
		var c Controller
		for _, message := range [][]byte{first, second, third} {
			if answer, done, _ := c.Step(mutual, message); done || len(answer) > MaxMessage {
				t.Fatalf("done: %v, with an answer of %d bytes", done, len(answer))
			}
		}
	})
}

type script [][]byte

func (*script) Send([]byte) error { return nil }

func (s *script) Receive() (next []byte, _ error) {
	next, *s = (*s)[0], (*s)[1:]
	return next, nil
}

func FuzzHost(f *testing.F) {
	m := record(f)
	f.Add(m[1], m[3])
	f.Fuzz(func(t *testing.T, challenge, success []byte) {
		h := newHost(&script{challenge, success}, mutual)
		if len(challenge) >= shortHeader {
			h.transaction = le.Uint16(challenge[4:])
		}
		if h.run([]uint8{1, 2, 3}, []uint8{nullGroup, 1}) == nil {
			t.Fatal("a controller without the key was believed")
		}
	})
}

func FuzzParseKey(f *testing.F) {
	f.Add(counting)
	f.Fuzz(func(t *testing.T, text string) {
		if key, _ := ParseKey(text); key != nil && len(key.boundTo("nqn")) < 32 {
			t.Fatal("a short key")
		}
	})
}
