// Package fifo has the queue, the free list and the tag table of the I/O path. They grow on demand, so that an
// idle owner holds little and a busy one stops allocating. None is safe for concurrent use.
package fifo

// Queue is a first-in, first-out ring. The zero value is empty.
type Queue[T any] struct {
	ring       []T // its length is a power of two
	head, size int
}

// Len returns the number of queued items.
func (q *Queue[T]) Len() int { return q.size }

// At returns the i-th oldest item. The pointer is valid until the next Push.
func (q *Queue[T]) At(i int) *T { return &q.ring[(q.head+i)&(len(q.ring)-1)] }

// Push adds an item at the back.
func (q *Queue[T]) Push(item T) {
	if q.size == len(q.ring) {
		q.grow()
	}
	*q.At(q.size) = item
	q.size++
}

// Pop removes the oldest item. The queue must not be empty.
func (q *Queue[T]) Pop() T {
	var zero T
	front := &q.ring[q.head]
	item := *front
	*front = zero
	q.head = (q.head + 1) & (len(q.ring) - 1)
	q.size--
	return item
}

func (q *Queue[T]) grow() {
	ring := make([]T, max(4, 2*len(q.ring)))
	n := copy(ring, q.ring[q.head:])
	copy(ring[n:], q.ring[:q.head])
	q.ring, q.head = ring, 0
}

// FreeList recycles objects, most recently used first, while they are still in the cache.
type FreeList[T any] struct{ free []*T }

// Get returns a recycled object as it was put, or a new one.
func (l *FreeList[T]) Get() *T {
	last := len(l.free) - 1
	if last < 0 {
		return new(T)
	}
	item := l.free[last]
	l.free = l.free[:last]
	return item
}

// Put takes an object back.
func (l *FreeList[T]) Put(item *T) { l.free = append(l.free, item) }
