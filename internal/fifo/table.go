package fifo

// Table gives out small numbers, such as tags, each with an item. A number that is given out again, the most
// recently returned first, has its item as it was left. The zero value is empty.
type Table[T any] struct {
	Items []T // by number, whether taken or not
	free  []int
}

// Take returns a number that is not in use, and its item. The pointer is valid until the next Take.
func (t *Table[T]) Take() (int, *T) {
	number := len(t.Items)
	if last := len(t.free) - 1; last >= 0 {
		number, t.free = t.free[last], t.free[:last]
	} else {
		t.Items = append(t.Items, *new(T))
	}
	return number, &t.Items[number]
}

// Return makes a number free.
func (t *Table[T]) Return(number int) { t.free = append(t.free, number) }

// Remove is Return that also clears the item, and returns what it was.
func (t *Table[T]) Remove(number int) (item T) {
	item, t.Items[number] = t.Items[number], item
	t.Return(number)
	return item
}

// Get returns the item of any number, even one from a peer, or else the zero value.
func (t *Table[T]) Get(number int) (item T) {
	if uint(number) < uint(len(t.Items)) {
		return t.Items[number]
	}
	return item
}

// Taken returns how many numbers are in use.
func (t *Table[T]) Taken() int { return len(t.Items) - len(t.free) }
