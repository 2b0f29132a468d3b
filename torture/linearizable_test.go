package torture

import (
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/anishathalye/porcupine"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// contested is how many blocks all hosts fight over: more than fits in a capsule, a page or a lock's stripe.
const contested = 24

type region [contested]stamp

// access is what a host asked, and outcome what it got.
type (
	access struct {
		step
		expected stamp
	}
	outcome struct {
		read       []stamp
		miscompare bool
	}
)

// atomicRegion is a disk on which each request happens at one instant, whatever its size.
func atomicRegion(initial region) porcupine.Model {
	return porcupine.Model{
		Init: func() any { return initial },
		Step: func(state, input, output any) (bool, any) {
			blocks, in, out := state.(region), input.(access), output.(outcome)
			switch {
			case in.op == millrace.Read:
				return slices.Equal(blocks[in.first:][:in.count], out.read), state
			case in.op == millrace.CompareAndWrite && blocks[in.first] != in.expected:
				return out.miscompare, state
			}
			for i := range in.count {
				blocks[in.first+i] = in.stamp
			}
			return !out.miscompare, blocks
		},
	}
}

// contender is a host in the fight. It compares with what it saw last.
type contender struct {
	device *millrace.Device
	random *rand.Rand
	seen   region
}

var clock atomic.Int64

func (c *contender) act(t *testing.T) porcupine.Operation {
	begun := clock.Add(1)
	in := access{op: millrace.Read, first: c.random.IntN(3) * 8, stamp: stamp(begun)}
	in.count = 1 + c.random.IntN(contested-in.first)
	data := in.stamp.fill(in.first, in.count)
	var out outcome
	var err error
	switch choice := c.random.IntN(4); {
	case choice == 0:
		in.op = millrace.Write
		_, err = c.device.WriteAt(data, int64(in.first)*blockSize)
	case choice == 1 && c.device.Info().MaxCompareAndWrite > 0:
		in.op, in.count, in.expected = millrace.CompareAndWrite, 1, c.seen[in.first]
		err = c.device.CompareAndWrite(t.Context(), in.expected.fill(in.first, 1), data[:blockSize], int64(in.first)*blockSize)
		out.miscompare = errors.Is(err, millrace.ErrMiscompare)
	default:
		_, err = c.device.ReadAt(data, int64(in.first)*blockSize)
		out.read = stampsIn(data, in.first)
		copy(c.seen[in.first:], out.read)
	}
	if err != nil && !out.miscompare {
		t.Error(err)
	}
	return porcupine.Operation{Input: in, Call: begun, Output: out, Return: clock.Add(1)}
}

// fight lets all hosts loose for a short history, which is quick to check.
func fight(t *testing.T, hosts []*contender) (porcupine.Model, []porcupine.Operation) {
	const each = 40
	data := make([]byte, contested*blockSize)
	_, err := hosts[0].device.ReadAt(data, 0)
	testbed.Must(t, err)
	history := make([]porcupine.Operation, each*len(hosts))
	var running sync.WaitGroup
	for i, host := range hosts {
		running.Go(func() {
			for j := range each {
				history[i*each+j] = host.act(t)
			}
		})
	}
	running.Wait()
	return atomicRegion(region(stampsIn(data, 0))), history
}

func TestHostsOnAllProtocolsAreLinearizable(t *testing.T) {
	schemes := diskSchemes(t)
	for _, backEnd := range backEnds() {
		t.Run(backEnd.name, func(t *testing.T) {
			v, _ := backEnd.create(t, "")
			server := testbed.Serve(t, configFor(v))
			var hosts []*contender
			for _, scheme := range schemes {
				hosts = append(hosts, &contender{device: testbed.Open(t, server.URL(scheme, v.Name)), random: randomFor(scheme)})
			}
			for range amount(3, 200) {
				model, history := fight(t, hosts)
				if result := porcupine.CheckOperationsTimeout(model, history, testbed.Patience); result != porcupine.Ok {
					t.Fatalf("%s: %+v", result, history)
				}
			}
		})
	}
}

func TestAStaleReadIsNotLinearizable(t *testing.T) {
	server := testbed.Serve(t, configFor(millrace.Volume{Source: "null:1M"})) // which forgets every write
	model, history := fight(t, []*contender{{device: testbed.Open(t, server.URL("nvme+tcp", "null")), random: randomFor("")}})
	if porcupine.CheckOperations(model, history) {
		t.Fatal("the checker saw nothing wrong")
	}
}
