package cache

import (
	"context"
	"fmt"
	"math"
	"time"

	"golang.org/x/sys/unix"

	"blobfused/azure"
	"blobfused/cache/internal/folder"
	"blobfused/cache/internal/life"
)

// errDropped is what going back to a dropped chunk gives: staged blocks cannot be read.
var errDropped = fmt.Errorf("%w: this part of the file has been uploaded and dropped from the cache, and cannot be used until the file is closed or synced; give the cache more room", ErrNoSpace)

// Truncate sets the size. overwrite says that this is an open with O_TRUNC.
func (d *Draft) Truncate(ctx context.Context, size int64, overwrite bool) error {
	return d.resize(ctx, size, func() error { return d.truncateLocked(size, overwrite) })
}

// Extend makes the draft at least size bytes long. Unlike a Truncate after a look
// at the size, it cannot cut off a write that comes in between.
func (d *Draft) Extend(ctx context.Context, size int64) error {
	return d.resize(ctx, size, func() error {
		if size <= d.head.Size {
			return nil
		}
		return d.truncateLocked(size, false)
	})
}

// resize runs change with the gate and Draft.mu held.
func (d *Draft) resize(ctx context.Context, size int64, change func() error) error {
	if size > MaxSize {
		return azure.ErrTooLarge
	}
	if err := d.gate.enter(ctx); err != nil {
		return err
	}
	defer d.gate.leave()
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.usableLocked(); err != nil {
		return err
	}
	return change()
}

func (d *Draft) truncateLocked(size int64, overwrite bool) error {
	h := &d.head
	if k := d.chunks[chunkAt(h.Unit, size).Start]; k != nil && k.dropped() && k.Start < size {
		return errDropped
	}
	event := life.Write
	if size == 0 {
		if event = life.Clear; overwrite {
			event = life.Truncate
		}
	}
	if !d.advanceLocked(event) {
		return errRebased
	}
	if size == 0 && h.Onto != nil {
		d.setBaseLocked(h.replaces())
	}
	d.writer.closeFile()
	var cut []*chunk
	d.dropped = false
	for _, k := range d.chunks {
		if chunkAt(h.Unit, k.Start).End > size && (k.Local.Overlaps(size, math.MaxInt64) || k.dropped()) {
			k.Local, k.Dirty = k.Local.Before(size), k.Dirty.Before(size)
			k.Block, k.Summed, k.prefix = "", false, prefixSums{}
			k.cuts++
			k.cancelUpload()
			cut = append(cut, k)
		}
		d.dropped = d.dropped || k.dropped()
	}
	h.Size, h.BaseLen, h.Time = size, min(h.BaseLen, size), time.Now()
	err := d.saveLocked(cut...)
	for _, k := range cut {
		if len(k.Local) == 0 {
			d.releaseLocked(k)
			continue
		}
		// Bytes past k.Local are never read, so this only frees the space.
		_ = d.c.drafts.With(d.fileOf(k), unix.O_WRONLY, func(f folder.File) error { return unix.Ftruncate(int(f), size-k.Start) })
		d.chargeChunkLocked(k)
	}
	return err
}

// ReadAt fills p from off on, up to the end of the draft.
func (d *Draft) ReadAt(ctx context.Context, p []byte, off int64) (int, error) {
	for {
		n, base, err := d.readAt(ctx, p, off)
		if base == nil || !d.baseMoved(ctx, base, err) {
			return n, err
		}
	}
}

// readAt never waits for the gate. If it is the base that failed, it returns the base's reader.
func (d *Draft) readAt(ctx context.Context, p []byte, off int64) (n int, failed *Reader, err error) {
	for n < len(p) {
		got, base, err := d.readLocal(p[n:], off+int64(n))
		if base != nil {
			_, err = base.ReadAt(ctx, p[n:n+got], off+int64(n))
		}
		if err != nil || got == 0 {
			return n, base, err
		}
		n += got
	}
	return n, nil, nil
}

// readLocal reads the run of written bytes or zeros at off. If the run is the
// base's, it returns its length and the base's reader instead.
func (d *Draft) readLocal(p []byte, off int64) (n int, base *Reader, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.readLocalLocked(p, off)
}

// readLocalLocked lets go of Draft.mu while it reads the disk, so that uploads do not hold up the writer.
func (d *Draft) readLocalLocked(p []byte, off int64) (n int, base *Reader, err error) {
	h := &d.head
	if h.Phase == life.Gone {
		return 0, nil, d.usableLocked()
	}
	if off >= h.Size {
		return 0, nil, nil
	}
	whole := chunkAt(h.Unit, off)
	local, end := false, min(off+int64(len(p)), h.Size, whole.End)
	k := d.chunks[whole.Start]
	if k != nil {
		if k.dropped() {
			return int(end - off), nil, errDropped
		}
		local, end = k.Local.Run(off, end)
	}
	switch {
	case local:
		name, cuts := d.fileOf(k), k.cuts
		d.mu.Unlock()
		err = d.c.drafts.With(name, unix.O_RDONLY, func(f folder.File) error { return f.Fill(p[:end-off], off-whole.Start) })
		d.mu.Lock()
		if k.cuts != cuts { // its bytes may have gone meanwhile
			return d.readLocalLocked(p, off)
		}
	case off >= h.BaseLen:
		clear(p[:end-off])
	case off >= sizeOf(h.Base): // it was stored behind another writer's bytes
		end, err = min(end, h.BaseLen), errRebased
	case d.view == nil:
		end, err = min(end, h.BaseLen), errNoBase
	default:
		if d.reader == nil {
			d.reader = d.view.Reader(h.Base)
		}
		end, base = min(end, h.BaseLen, h.Base.Size), d.reader
	}
	return int(end - off), base, err
}

// Detach copies in the base's bytes, so that an open file outlives its blob. It
// stops early once wanted returns false.
func (d *Draft) Detach(ctx context.Context, wanted func() bool) error {
	if err := d.gate.enter(ctx); err != nil {
		return err
	}
	defer d.gate.leave()
	buf := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buf)
	defer d.Pin()()
	for off, end := int64(0), d.baseLen(); off < end && wanted(); {
		n, base, err := d.readLocal(buf[:min(bufferSize, end-off)], off)
		if base != nil {
			if _, err = base.ReadAt(ctx, buf[:n], off); err == nil {
				err = d.store(ctx, buf[:n], off, 0, false)
			}
		}
		if err != nil || n == 0 {
			return err
		}
		off += int64(n)
	}
	return nil
}

// Pin keeps every chunk on local disk until unpin is called.
func (d *Draft) Pin() (unpin func()) {
	d.pins.Add(1)
	return func() { d.pins.Add(-1) }
}

func (d *Draft) baseLen() int64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.head.BaseLen
}
