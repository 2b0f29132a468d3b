package torture

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"

	"github.com/millrace-storage/millrace"
	"github.com/millrace-storage/millrace/internal/testbed"
)

// mode is a way for a host to issue its requests.
type mode struct {
	name    string
	options string
	queue   func(*millrace.Device, int) (*millrace.Queue, error) // nil for blocking calls
	engine  millrace.Engine                                      // the server's
}

var modes = []mode{
	{name: "queue", queue: (*millrace.Device).Queue},
	{name: "calls", options: "?nr_io_queues=2"},
	{name: "polled", options: "?nr_poll_queues=1", queue: (*millrace.Device).PollQueue},
	{name: "private", queue: (*millrace.Device).Queue, engine: millrace.Engine{PrivateCQs: true, PrivateReceives: true}},
}

// host runs the script on a device, and holds every answer against its model.
type host struct {
	*script
	model  *model
	device *millrace.Device
	queue  *millrace.Queue
	// excuses reports whether the faults under test may make a request fail like this.
	excuses   func(*millrace.Request) bool
	excused   int
	discarded [diskBlocks]bool // and not written since
}

func newHost() *host {
	return &host{script: newScript(), model: newModel(), excuses: func(*millrace.Request) bool { return false }}
}

func (h *host) connect(t *testing.T, url string, m mode) *host {
	h.device, h.queue = testbed.Open(t, url+m.options), nil
	if m.queue != nil {
		var err error
		h.queue, err = m.queue(h.device, 0)
		testbed.Must(t, err)
	}
	return h
}

// unknownOutcome excuses the one request that a client must not send twice.
func unknownOutcome(r *millrace.Request) bool {
	return r.Op == millrace.CompareAndWrite && errors.Is(r.Err, millrace.ErrDisconnected)
}

// play runs the script's next batches.
func (h *host) play(batches int) error {
	for range batches {
		if err := h.run(h.next()); err != nil {
			return fmt.Errorf("after write %d: %w", h.last, err)
		}
	}
	return nil
}

// audit reads the whole disk.
func (h *host) audit() error { return h.run([]step{{op: millrace.Read, count: diskBlocks}}) }

// settle zeroes what discards have left undefined, and flushes.
func (h *host) settle() error {
	var batch []step
	for block, discarded := range h.discarded {
		if last := len(batch) - 1; discarded && last >= 0 && batch[last].first+batch[last].count == block {
			batch[last].count++
		} else if discarded {
			batch = append(batch, step{op: millrace.WriteZeroes, first: block, count: 1})
		}
	}
	return errors.Join(h.run(batch), h.run([]step{{op: millrace.Flush}}), h.audit())
}

func (h *host) run(batch []step) error {
	var steps []step
	for _, s := range batch {
		if s.op == millrace.CompareAndWrite && len(h.model[s.first].now) > 1 {
			if err := h.run([]step{{op: millrace.Read, first: s.first, count: 1}}); err != nil {
				return err
			}
		}
		for block := s.first; block < s.first+s.count && s.op != millrace.Read && !s.miss; block++ {
			h.discarded[block] = s.op == millrace.Discard
		}
		steps = append(steps, h.fit(s)...)
	}
	requests := make([]millrace.Request, len(steps))
	for i, s := range steps {
		requests[i] = h.request(s)
	}
	if err := h.issue(requests); err != nil {
		return err
	}
	for i, s := range steps {
		if err := h.judge(s, &requests[i]); err != nil {
			return fmt.Errorf("%+v: %w", s, err)
		}
	}
	return nil
}

// fit puts a step in terms of what the protocol has, and cuts it to the protocol's limit.
func (h *host) fit(s step) (pieces []step) {
	info := h.device.Info()
	limit := int64(info.MaxTransfer)
	switch lacksCompare := info.MaxCompareAndWrite == 0 || len(h.model[s.first].now) > 1; {
	case s.op == millrace.Flush:
		return []step{s}
	case s.op == millrace.Discard:
		limit = info.MaxDiscard
	case s.op == millrace.WriteZeroes && info.MaxWriteZeroes > 0:
		limit = info.MaxWriteZeroes
	case s.op == millrace.CompareAndWrite && lacksCompare && s.miss:
		s.op, s.miss = millrace.Read, false
	case s.op == millrace.CompareAndWrite && lacksCompare, s.op == millrace.WriteZeroes:
		s.op = millrace.Write
	}
	for end := s.first + s.count; s.first < end && limit > 0; s.first += s.count {
		s.count = int(min(int64(end-s.first), limit/blockSize))
		pieces = append(pieces, s)
	}
	return pieces
}

func (h *host) request(s step) millrace.Request {
	r := millrace.Request{Op: s.op, Offset: int64(s.first) * blockSize, Length: int64(s.count) * blockSize, FUA: s.fua}
	switch s.op {
	case millrace.Read:
		r.Data, r.FUA = garbage.fill(s.first, s.count), false
	case millrace.Write:
		r.Data = s.stamp.fill(s.first, s.count)
	case millrace.CompareAndWrite:
		expected := h.model[s.first].now[0].fill(s.first, 1)
		if s.miss {
			expected[s.stamp%blockSize] ^= 1
		}
		r.Data = slices.Concat(expected, s.stamp.fill(s.first, 1))
	default:
		r.Deallocate = s.first%2 == 0
	}
	return r
}

// issue runs requests at once. It fails only if one hangs.
func (h *host) issue(requests []millrace.Request) error {
	ctx, cancel := context.WithTimeout(context.Background(), testbed.Patience)
	defer cancel()
	if h.queue == nil {
		var calls sync.WaitGroup
		for i := range requests {
			calls.Go(func() { requests[i].Err = call(ctx, h.device, &requests[i]) })
		}
		calls.Wait()
		return ctx.Err()
	}
	for i := range requests {
		h.queue.Submit(&requests[i])
	}
	for done := make([]*millrace.Request, len(requests)); h.queue.Outstanding() > 0; {
		if _, err := h.queue.Wait(ctx, done); err != nil {
			return fmt.Errorf("%d requests hang: %w", h.queue.Outstanding(), err)
		}
	}
	return nil
}

func call(ctx context.Context, d *millrace.Device, r *millrace.Request) (err error) {
	switch r.Op {
	case millrace.Read:
		_, err = d.ReadAtContext(ctx, r.Data, r.Offset)
	case millrace.Write:
		_, err = d.WriteAtContext(ctx, r.Data, r.Offset)
	case millrace.Discard:
		err = d.Discard(ctx, r.Offset, r.Length)
	case millrace.WriteZeroes:
		err = d.WriteZeroes(ctx, r.Offset, r.Length)
	case millrace.CompareAndWrite:
		err = d.CompareAndWrite(ctx, r.Data[:blockSize], r.Data[blockSize:], r.Offset)
	default:
	}
	if err == nil && (r.FUA || r.Op == millrace.Flush) {
		err = d.Flush(ctx)
	}
	return err
}

func (h *host) judge(s step, r *millrace.Request) error {
	switch {
	case s.miss && r.Err == nil:
		return fmt.Errorf("%w: a compare-and-write matched what is not there", errWrongData)
	case s.miss && errors.Is(r.Err, millrace.ErrMiscompare):
	case r.Err != nil && (errors.Is(r.Err, millrace.ErrMiscompare) || !h.excuses(r)):
		return r.Err
	case r.Err != nil:
		if h.excused++; s.op != millrace.Read && !s.miss {
			h.model.mayHaveWritten(s.first, s.count, s.stamp)
		}
	case s.op == millrace.Read:
		return h.model.read(s.first, r.Data)
	case s.op == millrace.Flush:
		h.model.flushed()
	case s.op == millrace.Discard:
		h.model.mayHaveWritten(s.first, s.count, zeros)
	default:
		h.model.wrote(s.first, s.count, s.stamp, s.fua)
	}
	return nil
}
