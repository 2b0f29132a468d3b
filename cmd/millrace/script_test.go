package main

import (
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
	"github.com/millrace-storage/millrace/internal/units"
)

func TestMain(m *testing.M) { testscript.Main(m, map[string]func(){"millrace": main}) }

// The scripts in testdata run the command as a user does.
func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir: "testdata",
		Setup: func(env *testscript.Env) error {
			env.Setenv("XDG_STATE_HOME", env.WorkDir+"/state")
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			// image FILE SIZE SEED: data at both ends, and a hole between them.
			"image": func(ts *testscript.TestScript, _ bool, args []string) {
				size, err := units.ParseSize(args[1])
				ts.Check(err)
				seed, err := strconv.ParseUint(args[2], 10, 64)
				ts.Check(err)
				f, err := os.Create(ts.MkAbs(args[0]))
				ts.Check(err)
				defer f.Close()
				data := testbed.Bytes(seed, int(min(size, 100_000)))
				for _, offset := range []int64{0, size - int64(len(data))} {
					_, err = f.WriteAt(data, offset)
					ts.Check(err)
				}
			},
			// served VOLUME...: serves until the script ends, and sets RDMA, TCP and PORT.
			"served": func(ts *testscript.TestScript, _ bool, args []string) {
				config := millrace.Config{Protocols: []string{"nvme"}}
				for _, arg := range args {
					config.Volumes = append(config.Volumes, millrace.ParseVolume(arg))
				}
				server := testbed.Serve(t, config)
				e := server.Endpoints()[0]
				host := strings.TrimSuffix(strings.TrimPrefix(e.URL, "nvme+rdma://"), "/"+e.Volume)
				ts.Setenv("RDMA", "nvme+rdma://"+host)
				ts.Setenv("TCP", "nvme+tcp://"+host)
				ts.Setenv("PORT", strings.TrimPrefix(host, "127.0.0.1:"))
			},
		},
	})
}
