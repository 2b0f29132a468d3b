package reactor

import (
	"container/heap"
	"time"
)

// Timer runs a task once, with a resolution of a millisecond. The zero value is stopped.
type Timer struct {
	task     Task
	deadline time.Duration
	place    int // its index in the heap, plus one
}

// Running reports whether the timer has been started and has not yet fired or been stopped.
func (t *Timer) Running() bool { return t.place != 0 }

// StartTimer runs task after delay, in place of whatever t was set to.
func (l *Loop) StartTimer(t *Timer, delay time.Duration, task Task) {
	l.StopTimer(t)
	t.task, t.deadline = task, Clock()+delay
	heap.Push(&l.timers, t)
}

// StopTimer stops t if it is running.
func (l *Loop) StopTimer(t *Timer) {
	if t.Running() {
		heap.Remove(&l.timers, t.place-1)
	}
}

func (l *Loop) fireTimers() (fired bool) {
	for len(l.timers) > 0 && l.timers[0].deadline <= l.now {
		t := l.timers[0]
		l.StopTimer(t)
		t.task.Run()
		l.settle()
		fired = true
	}
	return fired
}

// untilNextTimer returns a timeout for epoll_wait.
func (l *Loop) untilNextTimer() int {
	if len(l.timers) == 0 {
		return -1
	}
	return int(min(max(l.timers[0].deadline-l.now+time.Millisecond-1, 0), time.Hour) / time.Millisecond)
}

type timerHeap []*Timer

func (h *timerHeap) Len() int           { return len(*h) }
func (h *timerHeap) Less(i, j int) bool { return (*h)[i].deadline < (*h)[j].deadline }

func (h *timerHeap) Swap(i, j int) {
	s := *h
	s[i], s[j] = s[j], s[i]
	s[i].place, s[j].place = i+1, j+1
}

func (h *timerHeap) Push(x any) {
	t := x.(*Timer)
	*h = append(*h, t)
	t.place = len(*h)
}

func (h *timerHeap) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last] = nil
	*h = (*h)[:last]
	t.place = 0
	return t
}
