package inode

import (
	"errors"
	"syscall"
	"time"

	"blobfused/azure"
)

// The kinds of record. Applying one twice does no harm.
const (
	tagNode = iota + 1
	tagLookups
	tagDelete
	tagOpen
	tagClose
	tagNames
	tagLastID
	tagDeferredError
	tagBlobDetails // follows a tagNode that has a blob
	tagNotes
	tagPlace
	tagDirect
	tagHandleFailure
)

func bit(b bool) uint64 {
	if b {
		return 1
	}
	return 0
}

// Save records a node's fields.
func (t *Table[L]) Save(n *Node[L]) {
	if t.nodes[n.ID] != n {
		return
	}
	var parent uint64
	if n.parent != nil {
		parent = n.parent.ID
	}
	b := n.Blob
	t.log.add(tagNode, n.ID, parent, n.Ino, uint64(n.Type), n.lookups, bit(n.Removed), bit(n.Read), uint64(n.Failure), bit(b != nil))
	t.log.text(n.name, n.Draft)
	if b == nil {
		return
	}
	h := b.Headers
	t.log.add(uint64(b.Size), uint64(b.Modified.Unix()), bit(b.Archived), bit(b.Locked))
	t.log.text(b.Name, b.ETag, b.Type, h.Type, h.Encoding, h.Language, h.Disposition, h.CacheControl)
	t.log.add(uint64(len(b.Meta)))
	for _, p := range b.Meta {
		t.log.text(p.Key, p.Value)
	}
	var created int64
	if !b.Created.IsZero() {
		created = b.Created.Unix()
	}
	t.log.add(tagBlobDetails, n.ID, bit(b.Held), uint64(created), uint64(b.TagCount))
	t.log.text(b.MD5, b.VersionID, b.Owner, b.Group, b.Permissions, b.Tier, b.Scope)
}

func (t *Table[L]) saveNotes(n *Node[L]) {
	t.log.add(tagNotes, n.ID)
	t.log.text(n.notes)
}

func (t *Table[L]) saveHandle(h *Handle[L]) { t.log.add(tagOpen, h.ID, h.Node.ID, bit(h.Write)) }

func (t *Table[L]) saveNames(h *Handle[L], from int) {
	t.log.add(tagNames, h.ID, uint64(from), uint64(len(h.Names)-from))
	t.log.text(h.Names[from:]...)
}

func (t *Table[L]) savePlace(h *Handle[L]) {
	p := h.Place
	t.log.add(tagPlace, h.ID, bit(p.Started), bit(p.Again), uint64(p.Passed))
	t.log.text(p.Prefix, p.Marker)
	for _, names := range [][]string{p.Pending, p.Skip} {
		t.log.add(uint64(len(names)))
		t.log.text(names...)
	}
}

// Flush writes the changes so far as one step. It must precede the reply that
// tells the kernel of them.
func (t *Table[L]) Flush() error {
	l := &t.log
	if !l.behind && l.end-l.start <= 2*l.snapshot+slack {
		return l.write()
	}
	if !l.behind {
		if err := l.write(); err != nil {
			return err
		}
	}
	l.pending = l.pending[:0]
	start := l.end
	l.add(tagLastID, t.lastID, tagDeferredError, uint64(t.deferredError))
	for _, n := range t.nodes {
		t.Save(n)
		if n.notes != "" {
			t.saveNotes(n)
		}
		if len(l.pending) > keptBuffer/2 {
			if err := l.write(); err != nil {
				return err
			}
		}
	}
	for _, h := range t.handles {
		t.saveHandle(h)
		t.saveNames(h, 0)
		t.savePlace(h)
		if h.Direct {
			t.SetDirect(h)
		}
		if h.Failure != 0 {
			t.FailHandle(h, h.Failure)
		}
	}
	if err := l.write(); err != nil {
		return err
	}
	return l.restart(start)
}

func (t *Table[L]) load() error {
	frames, err := t.log.read()
	if err != nil {
		return err
	}
	// A snapshot is in no order, so names are linked once all nodes are known.
	parents := map[uint64]uint64{}
	for _, frame := range frames {
		for d := (&decoder{data: frame}); len(d.data) > 0; {
			if t.apply(d, parents); d.bad {
				return errors.New("the inode table is damaged")
			}
		}
	}
	for id, n := range t.nodes {
		t.link(n, t.nodes[parents[id]], n.name)
	}
	t.log.pending, t.log.snapshot = nil, (t.log.end-t.log.start)/2
	return nil
}

func (t *Table[L]) apply(d *decoder, parents map[uint64]uint64) {
	tag, id := d.number(), d.number()
	n, h := t.nodes[id], t.handles[id]
	switch tag {
	case tagNode:
		if n == nil {
			n = &Node[L]{ID: id}
			t.nodes[id], t.lastID = n, max(t.lastID, id)
		}
		parents[id], n.Ino, n.Type, n.lookups = d.number(), d.number(), uint32(d.number()), d.number()
		n.Removed, n.Read, n.Failure = d.number() != 0, d.number() != 0, syscall.Errno(d.number())
		hasBlob := d.number() != 0
		if n.name, n.Draft, n.Blob = d.text(), d.text(), nil; hasBlob {
			n.Blob = d.blob()
		}
	case tagBlobDetails:
		b := &azure.Blob{}
		if n != nil && n.Blob != nil {
			b = n.Blob
		}
		d.blobDetails(b)
	case tagNotes:
		if notes := d.text(); n != nil {
			n.notes = notes
		}
	case tagLookups:
		if lookups := d.number(); n != nil {
			n.lookups = lookups
		}
	case tagDelete:
		delete(t.nodes, id)
		delete(parents, id)
	case tagOpen:
		if n, write := t.nodes[d.number()], d.number() != 0; n != nil {
			t.OpenHandle(id, n, write)
		}
	case tagClose:
		if h != nil {
			t.CloseHandle(h)
		}
	case tagNames:
		keep, more := d.number(), d.texts()
		if h != nil && keep <= uint64(len(h.Names)) {
			h.Names = append(h.Names[:keep], more...)
		}
	case tagPlace:
		p := Place{Started: d.number() != 0, Again: d.number() != 0, Passed: int64(d.number())}
		p.Prefix, p.Marker, p.Pending, p.Skip = d.text(), d.text(), d.texts(), d.texts()
		if h != nil {
			h.Place = p
		}
	case tagDirect:
		if h != nil {
			h.Direct = true
		}
	case tagHandleFailure:
		if errno := syscall.Errno(d.number()); h != nil {
			h.Failure = errno
		}
	case tagLastID:
		t.lastID = max(t.lastID, id)
	case tagDeferredError:
		t.deferredError = syscall.Errno(id)
	default:
		d.bad = true
	}
}

func (d *decoder) blob() *azure.Blob {
	b := &azure.Blob{Size: int64(d.number()), Modified: time.Unix(int64(d.number()), 0), Archived: d.number() != 0, Locked: d.number() != 0}
	b.Name, b.ETag, b.Type = d.text(), d.text(), d.text()
	b.Headers = azure.Headers{Type: d.text(), Encoding: d.text(), Language: d.text(), Disposition: d.text(), CacheControl: d.text()}
	for range d.count() {
		b.Meta = append(b.Meta, azure.Pair{Key: d.text(), Value: d.text()})
	}
	return b
}

func (d *decoder) blobDetails(b *azure.Blob) {
	b.Held = d.number() != 0
	if created := int64(d.number()); created != 0 {
		b.Created = time.Unix(created, 0)
	}
	b.TagCount = int(d.number())
	b.MD5, b.VersionID, b.Owner, b.Group, b.Permissions, b.Tier, b.Scope = d.text(), d.text(), d.text(), d.text(), d.text(), d.text(), d.text()
}
