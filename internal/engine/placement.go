package engine

import (
	"fmt"
	"slices"
)

// Placement is one connection's, or one initiator queue's, count against a vector.
type Placement struct {
	Vector *Vector
	group  string
}

// Place picks, among the first limit vectors, the one with the fewest of the group's connections, and
// among those the one with the fewest of all. So one host's queues spread before anything else does.
func (e *Engine) Place(group string, limit int) (Placement, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.connections >= e.config.MaxConnections {
		return Placement{}, fmt.Errorf("the limit of %d connections is reached", e.config.MaxConnections)
	}
	own := e.groups[group]
	if own == nil {
		own = make([]int, len(e.vectors))
		e.groups[group] = own
	}
	best := e.vectors[0]
	for _, v := range e.vectors[:max(1, min(limit, len(e.vectors)))] {
		if mine, least := own[v.Index], own[best.Index]; mine < least || mine == least && v.placed < best.placed {
			best = v
		}
	}
	own[best.Index]++
	best.placed++
	e.connections++
	return Placement{best, group}, nil
}

// Leave undoes Place. It does nothing for the zero value.
func (p Placement) Leave() {
	if p.Vector == nil {
		return
	}
	e := p.Vector.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	e.connections--
	p.Vector.placed--
	own := e.groups[p.group]
	if own[p.Vector.Index]--; slices.Max(own) == 0 {
		delete(e.groups, p.group)
	}
}
