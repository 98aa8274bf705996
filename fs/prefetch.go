package fs

import (
	"blobfused/azure"
	"blobfused/cache"
)

// opened is told of every open for reading. The caller does not hold nodeTable.mu.
func (m *Mount) opened(n *node) {
	var reader *cache.Reader
	m.locked(func() {
		if n.Blob != nil && n.Live.file == nil {
			reader = m.readerLocked(n)
		}
	})
	if reader != nil {
		reader.Opened()
	}
}

// prefetchAfter is told that a file is being read from its start. It shows the
// cache the file's neighbours, which may be read next.
func (m *Mount) prefetchAfter(n *node) {
	if prefetch := m.view.CountFile(); !prefetch {
		return
	}
	var b *azure.Blob
	m.locked(func() {
		if n.Parent() != nil {
			b = n.Blob
		}
	})
	if b == nil {
		return
	}
	near := m.tree.Neighbours(b.Name)
	if near == nil {
		m.view.PrefetchAfter(cache.Page{}, 0, nil)
		return
	}
	m.view.PrefetchAfter(cache.Page{ID: near.First, Len: near.Len, Size: near.Size}, near.Index, func(i int) *azure.Blob {
		if e, known := m.tree.Current(near.Entry(i)); known && !e.Dir {
			return e.Blob
		}
		return nil
	})
}
