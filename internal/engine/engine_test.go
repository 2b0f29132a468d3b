package engine_test

import (
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/millrace-storage/millrace/internal/engine"
	"github.com/millrace-storage/millrace/internal/rdma"
	"github.com/millrace-storage/millrace/internal/reactor"
	"github.com/millrace-storage/millrace/internal/testbed"
)

func TestNoWakeUpIsLost(t *testing.T) {
	const rounds = 2000
	client, _ := newRig(t, engine.Config{Vectors: 1}).dial(queueDepth)
	client.conn.Vector.Call(func() {
		client.onMessage = func(p *peer, data []byte) {
			if p.received.Load() < rounds-1 {
				echo(p, data)
			}
		}
	})
	client.send(1, "ping") // both loops go to sleep between any two messages
	client.await(t, rounds)
}

func TestASpentBudgetLeavesNothingBehind(t *testing.T) {
	r := newRig(t, engine.Config{Vectors: 1, PollBatch: 4})
	var clients []*peer
	for range 12 {
		client, _ := r.dial(queueDepth)
		clients = append(clients, client)
	}
	// Held up, the server finds several budgets of completions at once, and no later event.
	r.server.Vectors()[0].Call(func() {
		for _, client := range clients {
			client.send(queueDepth, "burst")
		}
	})
	for _, client := range clients {
		client.await(t, queueDepth)
	}
	if s := r.server.Vectors()[0].Snapshot(); s.Completions < 2*s.Polls || s.Completions > 4*s.Polls {
		t.Fatalf("%d completions in %d polls are not batches of up to 4", s.Completions, s.Polls)
	}
}

func TestConnectionsShareACQAndReturnExactlyWhatTheyReserved(t *testing.T) {
	r := newRig(t, engine.Config{Vectors: 1})
	v := r.client.Vectors()[0]
	first, _ := r.dial(10)
	before := v.Snapshot()
	second, _ := r.dial(50)
	if after := v.Snapshot(); after.CQs != 1 || after.CQReserved != 2*before.CQReserved+40 {
		t.Fatalf("from %+v to %+v", before, after)
	}
	second.close()
	if after := v.Snapshot(); after.CQReserved != before.CQReserved {
		t.Fatalf("from %+v to %+v", before, after)
	}
	first.close()
	testbed.Eventually(t, "all is returned", func() bool { return total(r.client, reserved)+total(r.server, reserved) == 0 })
}

func TestAFailedSetUpKeepsNothing(t *testing.T) {
	r := newRig(t, engine.Config{Vectors: 1, MaxConnections: 1})
	v := r.client.Vectors()[0]
	for range 3 {
		if _, err := r.dialLimited(v, limitedLink{maxCQ: 4096, failQP: true}, 16); !errors.Is(err, errNoQP) {
			t.Fatal(err)
		}
	}
	kept, _ := r.dial(16)
	held := v.Snapshot().CQReserved
	if _, err := r.dialLimited(v, limitedLink{maxCQ: 4096}, 16); err == nil {
		t.Fatal("a connection passed the server's limit")
	}
	if now := v.Snapshot().CQReserved; now != held {
		t.Fatalf("a refused connection left %d entries reserved", now-held)
	}
	kept.close()
	if s := v.Snapshot(); s.CQReserved != 0 || s.Connections != 0 {
		t.Fatalf("%+v", s)
	}
}

func TestPollQueuesGetPrivateCQs(t *testing.T) {
	r := newRig(t, engine.Config{Vectors: 1})
	v, err := r.client.NewPolledVector(0)
	testbed.Must(t, err)
	defer v.Stop()
	for range 2 {
		p, err := r.dialLimited(v, limitedLink{maxCQ: 4096}, 16)
		testbed.Must(t, err)
		p.send(1, "ping")
		p.await(t, 1)
		if s := v.Snapshot(); s.CQs != 1 || s.Completions == 0 || total(r.client, func(s engine.Stats) int { return s.CQs }) != 0 {
			t.Fatalf("%+v", s)
		}
		if p.close(); v.Snapshot().CQs != 0 {
			t.Fatal("a private CQ went to the pool")
		}
	}
}

func TestSmallCQsAreAddedAndNeverOverrun(t *testing.T) {
	r := newRig(t, engine.Config{Vectors: 1})
	v := start(t, engine.Config{Vectors: 1, PrivateReceives: true}).Vectors()[0]
	small := limitedLink{maxCQ: 4 * queueDepth}
	if _, err := r.dialLimited(v, small, 4*queueDepth); err == nil || !strings.Contains(err.Error(), "completion entries") || v.Snapshot().CQs != 0 {
		t.Fatalf("a reservation that can never fit gave %v", err)
	}
	var clients []*peer
	for range 5 {
		p, err := r.dialLimited(v, small, queueDepth)
		testbed.Must(t, err)
		clients = append(clients, p)
	}
	if s := v.Snapshot(); s.CQs != 3 || s.CQReserved != 5*2*queueDepth {
		t.Fatalf("%+v", s)
	}
	// Every send completes, and so does every receive: the most that a connection can put in its CQ.
	var sent atomic.Int64
	v.Call(func() {
		for _, p := range clients {
			for range queueDepth {
				p.conn.Send([]byte("full"), rdma.Local{}, engine.CompleterFunc(func(err error) {
					if err == nil {
						sent.Add(1)
					}
				}))
			}
		}
	})
	for _, p := range clients {
		p.await(t, queueDepth)
	}
	testbed.Eventually(t, "all sends complete", func() bool { return sent.Load() == 5*queueDepth })
}

// Connections die with messages under way, more of them in all than the SRQ has buffers. Their successors
// take over their slots, and on a card perhaps their QP numbers.
func TestADyingConnectionReachesNoOtherAndReturnsItsSharedBuffers(t *testing.T) {
	r := newRig(t, engine.Config{Vectors: 1})
	bystander, _ := r.dial(queueDepth)
	for round := range 20 {
		client, server := r.dial(queueDepth)
		name := fmt.Sprint("round ", round)
		server.conn.Vector.Call(func() {
			server.onMessage = func(p *peer, data []byte) {
				if string(data) != name || p.received.Load() > 0 {
					t.Errorf("%s got %q as its message %d", name, data, p.received.Load())
				}
				echo(p, data)
				p.conn.Close(engine.ErrFinished)
			}
		})
		client.send(queueDepth, name)
		<-server.conn.Gone()
		client.close()
	}
	bystander.send(queueDepth, "still here")
	bystander.await(t, queueDepth)
}

func TestAFullSendQueueDefers(t *testing.T) {
	client, server := newRig(t, engine.Config{Vectors: 1}).dial(4)
	var order []byte
	server.conn.Vector.Call(func() { server.onMessage = func(_ *peer, data []byte) { order = append(order, data[0]) } })
	client.conn.Vector.Call(func() {
		message := []byte{0}
		for i := range 200 { // nobody waits for any of them
			message[0] = byte(i)
			client.conn.Send(message, rdma.Local{}, nil)
		}
	})
	server.await(t, 200)
	for i, got := range order {
		if int(got) != i {
			t.Fatalf("message %d came as number %d", got, i)
		}
	}
}

func TestPostsOnADeadConnectionFail(t *testing.T) {
	client, _ := newRig(t, engine.Config{Vectors: 1}).dial(4)
	outcomes := make(chan error, 11)
	post := func() {
		client.conn.Send([]byte("late"), rdma.Local{}, engine.CompleterFunc(func(err error) { outcomes <- err }))
	}
	client.conn.Vector.Call(func() {
		client.conn.Close(engine.ErrFinished)
		for range 10 {
			post()
		}
	})
	<-client.conn.Gone()
	client.conn.Vector.Call(post)
	for range 11 {
		if err := <-outcomes; !errors.Is(err, engine.ErrFinished) {
			t.Fatal(err)
		}
	}
}

func TestConnectionsSpreadFewestFirstAndShareTheirVectorsReceives(t *testing.T) {
	r := newRig(t, engine.Config{Vectors: 2})
	receiveBytes := func() int { return total(r.server, func(s engine.Stats) int { return s.ReceiveBytes }) }
	expectBalance := func(each int) {
		t.Helper()
		for _, v := range r.server.Vectors() {
			if got := v.Snapshot().Connections; got != each {
				t.Fatalf("vector %d has %d connections, not %d", v.Index, got, each)
			}
		}
	}
	r.dial(4)
	r.dial(4)
	expectBalance(1)
	withTwo := receiveBytes()
	var onFirst []*peer
	for range 14 {
		if _, server := r.dial(4); server.conn.Vector.Index == 0 {
			onFirst = append(onFirst, server)
		}
	}
	expectBalance(8)
	if receiveBytes() != withTwo {
		t.Fatalf("receive memory grew from %d to %d bytes", withTwo, receiveBytes())
	}
	for _, server := range onFirst {
		server.close()
	}
	for range onFirst {
		r.dial(4)
	}
	expectBalance(8)
}

func TestAHostsOwnQueuesSpreadFirst(t *testing.T) {
	e := start(t, engine.Config{Vectors: 3})
	for range 5 {
		_, err := e.Place("crowd", 1) // as on a card with one completion vector
		testbed.Must(t, err)
	}
	var got []int
	for range 3 {
		p, err := e.Place("host", 3)
		testbed.Must(t, err)
		got = append(got, p.Vector.Index)
	}
	if fmt.Sprint(got) != "[1 2 0]" {
		t.Fatal(got)
	}
}

// One connection holds the whole pool. Another waits for it, in order, while its CQ goes on working.
func TestAShortageOfBuffersIsAWait(t *testing.T) {
	r := newRig(t, engine.Config{Vectors: 1, BufferLimit: engine.MaxBuffer})
	client, holder := r.dial(4)
	_, waiter := r.dial(4)
	_, doomed := r.dial(4)
	events := make(chan string, 8)
	claim := func(p *peer, name string, size int) *engine.Buffer {
		b := new(engine.Buffer)
		report := engine.CompleterFunc(func(err error) { events <- fmt.Sprint(name, " ", len(b.Bytes), " ", err != nil) })
		p.conn.Vector.Call(func() {
			if p.conn.Share.Claim(b, size, report) {
				report(nil)
			}
		})
		return b
	}
	expect := func(want string) {
		t.Helper()
		if got := <-events; got != want {
			t.Fatalf("got %q, want %q", got, want)
		}
	}
	v := holder.conn.Vector
	whole := claim(holder, "whole", engine.MaxBuffer)
	expect("whole 1048576 false")
	claim(doomed, "doomed", 100)
	small, large := claim(waiter, "small", 100), claim(waiter, "large", engine.MaxBuffer)
	client.send(1, "ping")
	client.await(t, 1)
	doomed.close()
	expect("doomed 0 true")
	v.Call(whole.Release)
	expect("small 100 false")
	v.Call(small.Release)
	expect("large 1048576 false")
	v.Call(large.Release)
	if s := v.Snapshot(); s.BufferBytes != 0 || total(r.server, connections) != 2 {
		t.Fatalf("%+v", s)
	}
}

// Linux's siw does this: the completion of a send comes before that of the READ posted ahead of it.
func TestALaterCompletionDoesNotFinishARead(t *testing.T) {
	r := newRig(t, engine.Config{Vectors: 1})
	v, qp := r.client.Vectors()[0], &scriptedQP{}
	p, err := r.dialLimited(v, limitedLink{maxCQ: 4096, script: qp}, 16)
	testbed.Must(t, err)
	var finished []string
	note := func(what string) engine.Completer {
		return engine.CompleterFunc(func(error) { finished = append(finished, what) })
	}
	v.Call(func() {
		p.conn.Fetch(rdma.Local{Bytes: make([]byte, 8)}, []rdma.Remote{{Length: 8}}, note("read"))
		p.conn.Send(nil, rdma.Local{}, note("send"))
	})
	for _, step := range []struct {
		complete int
		want     string
	}{{1, "[]"}, {0, "[read send]"}} {
		v.Call(func() { qp.ready = append(qp.ready, rdma.Completion{ID: qp.posted[step.complete]}) })
		var got string
		testbed.Eventually(t, "it is polled", func() (polled bool) {
			v.Call(func() { polled, got = len(qp.ready) == 0, fmt.Sprint(finished) })
			return polled
		})
		if got != step.want {
			t.Fatalf("finished %s, want %s", got, step.want)
		}
	}
}

// An iWARP card ends a connection whose first message finds no receive, and receives reach a card in a deferred task.
func TestTheHandshakeWaitsForDeferredPosts(t *testing.T) {
	r := newRig(t, engine.Config{Vectors: 1})
	var posted atomic.Bool
	link := watchedLink{r.resolve(), func() {
		if !posted.Load() {
			t.Error("the handshake began before the posts were flushed")
		}
	}}
	p := &peer{}
	options := p.options(queueDepth)
	options.Attach = func(c *engine.Conn) engine.Handler {
		c.Vector.Defer(reactor.Func(func() {
			time.Sleep(50 * time.Millisecond) // as if the loop's thread had lost its core
			posted.Store(true)
		}))
		return p
	}
	_, _, err := r.client.Vectors()[0].Connect(t.Context(), link, options)
	testbed.Must(t, err)
}
