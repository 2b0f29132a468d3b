package configfile

import (
	_ "embed"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

//go:embed testdata/version1.toml
var version1 string

func TestVersion1HoweverItIsSaved(t *testing.T) {
	want := millrace.Config{
		Name: "nas", StateDir: "/etc/m/state", Listen: []string{"eth1", "fd00::1"}, Allow: []string{"10.0.0.0/24", "nqn.2027-01.example:host"},
		Protocols: []string{"nvme", "nfs"}, Ports: map[string]int{"nvme": 4421, "nfs+rdma": 20050}, Fabric: "software", Patient: true,
		Engine: millrace.Engine{Vectors: 3, Pin: true, MaxConnections: 100, BufferLimit: 64 << 20, PollBatch: 8, PrivateCQs: true, PrivateReceives: true},
		Volumes: []millrace.Volume{{
			Name: "db", Source: "/etc/m/images/café 1.img", BlockSize: 4096, Direct: true, Allow: []string{"10.0.0.7"},
			Secrets: millrace.Secrets{CHAPUser: "a", CHAPSecret: "b", MutualCHAPUser: "c", MutualCHAPSecret: "d", NVMeHostKey: "e", NVMeControllerKey: "f"},
			Disks:   []millrace.Disk{{LUN: 3, Source: "mem:1G", ReadOnly: true, BlockSize: 1024, Direct: true}},
		}, {Source: "/srv/share", ReadOnly: true, NoRootSquash: true}},
	}
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(version1)
	testbed.Must(t, err)
	for form, text := range map[string]string{
		"plain": version1, "CRLF": strings.ReplaceAll(version1, "\n", "\r\n"), "BOM": "\uFEFF" + version1, "UTF-16": wide,
		"4 KiB": strings.Replace(version1, `"4k"`, `"4 KiB"`, 1), "no last newline": strings.TrimSpace(version1),
	} {
		got, err := Parse("/etc/m/millrace.toml", []byte(text), Flags{})
		if err != nil {
			t.Errorf("%s: %v", form, err)
		} else if !reflect.DeepEqual(got.Config, want) || got.Metrics != "127.0.0.1:9420" || got.LogFormat != "json" {
			t.Errorf("%s: got %+v", form, got)
		}
	}
}

func TestErrorsNameTheLineAndTheCause(t *testing.T) {
	const first = "[[volume]]\nsource = 'mem:1M'\n"
	for text, want := range map[string]string{
		"# nothing yet\n":                                          "f has no settings",
		"version = 2\nnew_key = 1":                                 "f:1: this release reads only version = 1",
		"version = '1'":                                            "f:1: version must be a whole number",
		"\nname = \"nas":                                           "f:2: not valid TOML",
		"name = 'caf\xe9'":                                         "save the file as UTF-8",
		"name =\u00a0'a'":                                          "f:1: not valid TOML: U+00A0 at column 7",
		"\nname = “a”":                                             "f:2: not valid TOML: U+201C",
		"name = 'a'\nname = 'b'":                                   "f:2: not valid TOML",
		"\n\nlisen = ['eth0']":                                     `f:3: unknown key "lisen"`,
		"allow = [\n'any',\n'10.0.0',\n]":                          `f:3: cannot allow "10.0.0"`,
		"listen = ['127.0.0.1:4420']":                              "f:1: cannot listen",
		"[ports]\nnvme = 70000":                                    "f:2: 70000 is not a port",
		"[engine]\npin = 'yes'":                                    "f:2: pin must be true or false",
		"[engine]\npin = true\nvectors = 5000":                     "f:3: cannot run 5000 vectors",
		"metrics = ':9420'":                                        "f:1: metrics needs an address",
		"[volume]\nsource = 'mem:1M'":                              "f:1: there can be several of these, so start each with [[volume]]",
		first + "[[volume]]\nname = 'b'":                           "f:3: source is missing",
		first + "[[volume]]\n\nsource = 'null:1Q'":                 `f:5: "1Q" is not a size`,
		first + first:                                              "f:3: two volumes are named mem",
		first + "block_size = '3k'":                                "f:3: a volume cannot have 3072-byte blocks",
		first + "allow = []":                                       "f:3: an empty allow",
		first + "secrets.chap_secret = 123456789":                  "f:3: chap_secret must be text",
		first + "secrets = { nvme_host_key = '123456789' }":        "f:3: cannot use nvme_host_key",
		first + "[[volume.disk]]\nsource = 'mem:1M'\nlun = 256":    "f:5: each further disk of mem needs a LUN",
		"volume = [\n{source = 'mem:1M'},\n{source = 'mem:0'},\n]": "f:3: a volume cannot have the size 0",
	} {
		s, err := Parse("f", []byte(text), Flags{})
		if err == nil {
			_, _, err = s.Check()
			err = s.Explain(err)
		}
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "123456789") {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
}

func TestFlagsLieOverTheFile(t *testing.T) {
	s, err := Parse("/etc/m/f", []byte(version1), Flags{
		Settings:    Table{"allow": []any{"bad"}, "state_dir": "here", "engine": Table{"vectors": int64(1)}, "volume": []any{Table{"source": "x.img"}}},
		EveryVolume: Table{"read_only": true},
	})
	testbed.Must(t, err)
	if s.StateDir != "here" || s.Engine.Vectors != 1 || !s.Engine.Pin || s.Volumes[2].Source != "x.img" || !s.Volumes[0].ReadOnly || !s.Volumes[2].ReadOnly {
		t.Errorf("got %+v", s.Config)
	}
	s.Protocols, s.Ports = nil, nil
	if _, _, err = s.Check(); !strings.HasPrefix(s.Explain(err).Error(), "cannot allow") {
		t.Errorf("a flag's fault was given a line: %v", s.Explain(err))
	}
}

func TestSecretsThatAnyoneCanReadAreNoticed(t *testing.T) {
	path := filepath.Join(t.TempDir(), "f")
	testbed.Must(t, os.WriteFile(path, []byte(version1), 0o600))
	for mode, want := range map[os.FileMode]bool{0o640: false, 0o644: true} {
		testbed.Must(t, os.Chmod(path, mode))
		if s, err := Load(path, Flags{}); err != nil || s.Exposed != want {
			t.Errorf("mode %o: got %+v, %v", mode, s, err)
		}
	}
}

func TestThePackagedFileAndItsExamplesAreValid(t *testing.T) {
	data, err := os.ReadFile("../../packaging/millrace.toml")
	testbed.Must(t, err)
	for text, volumes := range map[string]int{string(data): 0, strings.NewReplacer("# ", "# ", "#", "").Replace(string(data)): 2} {
		s, err := Parse("f", []byte(text), Flags{})
		testbed.Must(t, err)
		if _, _, err := s.Check(); err != nil || len(s.Volumes) != volumes {
			t.Errorf("got %d volumes, %v", len(s.Volumes), err)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(version1))
	f.Add([]byte("volume = [{source = 'a', disk = [{lun = 1}]}]\nengine.pin = true"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if _, err := Parse("f", data, Flags{Settings: Table{"volume": []any{Table{"source": "mem:1M"}}}}); err != nil && !strings.HasPrefix(err.Error(), "f") {
			t.Errorf("the error names no file: %v", err)
		}
	})
}
