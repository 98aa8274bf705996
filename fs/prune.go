package fs

import (
	"cmp"
	"slices"
	"time"
)

// count notes that a mount's nodes grew or shrank. The kernel forgets nodes only
// when the whole machine is short of memory, so past our budget we ask it to.
func (s *Shared) count(grown int) {
	if s.nodes.Add(int64(grown)) > s.maxNodes && grown > 0 && s.pruning.CompareAndSwap(false, true) {
		go s.prune()
	}
}

func (s *Shared) prune() {
	// The pause bounds the work when the nodes are all in use.
	defer time.AfterFunc(10*time.Millisecond, func() { s.pruning.Store(false) })
	var largest *Mount
	most := 0
	for _, m := range s.mounts(nil) {
		m.locked(func() {
			if m.table.Len() > most && !m.draining && m.notifier.idle() {
				largest, most = m, m.table.Len()
			}
		})
	}
	if largest != nil && int64(most) > s.maxNodes/64 {
		largest.locked(func() { largest.pruneLocked(int(s.nodes.Load() - s.maxNodes*15/16)) })
	}
}

// pruneLocked picks the nodes that were given out longest ago.
func (m *Mount) pruneLocked(count int) {
	var idle []*node
	for n := range m.table.Nodes() {
		if open, _ := n.Handles(); n.Parent() != nil && n.IsLeaf() && open == 0 && n.Live.file == nil {
			idle = append(idle, n)
		}
	}
	slices.SortFunc(idle, func(a, b *node) int { return cmp.Compare(a.Live.given, b.Live.given) })
	var victims []name
	for _, n := range idle[:max(0, min(count, len(idle)))] {
		m.given++
		n.Live.given = m.given // if the kernel keeps it, the next round tries others
		victims = append(victims, name{n.ID, n.Parent().ID, n.Name(), n.IsDir()})
	}
	m.notifier.prune(victims)
}
