package cache

// This file puts writes into a draft's chunks, at the cost of a copy.
//
// A draft keeps the file of the chunk that it last wrote open. The journal must
// know of every write that was acknowledged, but most need no record of their own:
//
//   - A sequential writer's record says that the chunk is growing. While that is
//     the journal's last record, the length of the chunk's file tells how far the
//     writer has come, since the kernel keeps it through a worker's death.
//   - A write over bytes that are unsaved already changes nothing that the journal holds.
//
// Bytes always reach the file before a record names them.

import (
	"cmp"
	"context"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"blobfused/azure"
	"blobfused/cache/internal/folder"
	"blobfused/cache/internal/journal"
	"blobfused/cache/internal/life"
	"blobfused/cache/internal/span"
)

// staleTime bounds how far a worker's death can set a file's mtime back.
const staleTime = time.Second

// writer is what a draft remembers between writes. Draft.mu guards it.
type writer struct {
	open     *openChunk
	busy     *chunk    // being written with Draft.mu released, so it is neither dropped nor sent
	next     int64     // where the last write ended
	recorded time.Time // of the last write that the journal was told of
}

// openChunk is a chunk's file, held open.
type openChunk struct {
	chunk  *chunk
	file   folder.File
	length int64
}

// closeFile lets go of the open file. The next write opens it again.
func (w *writer) closeFile() {
	if w.open != nil {
		w.open.file.Close()
		w.open = nil
	}
}

// WriteAt puts p at off. After an error the caller must Fail the draft.
func (d *Draft) WriteAt(ctx context.Context, p []byte, off int64) error {
	return d.write(ctx, p, off, false)
}

// Append is WriteAt for a file opened with O_APPEND, which the kernel has placed at off.
func (d *Draft) Append(ctx context.Context, p []byte, off int64) error {
	return d.write(ctx, p, off, true)
}

func (d *Draft) write(ctx context.Context, p []byte, off int64, appends bool) error {
	if off > MaxSize-int64(len(p)) {
		return azure.ErrTooLarge
	}
	if err := d.gate.enter(ctx); err != nil {
		return err
	}
	defer d.gate.leave()
	return d.store(ctx, p, off, time.Now().UnixNano(), appends)
}

// store is for a caller that holds the gate. now is 0 for bytes that are only copied from the base.
func (d *Draft) store(ctx context.Context, p []byte, off, now int64, appends bool) error {
	for len(p) > 0 {
		d.mu.Lock()
		whole := chunkAt(d.head.Unit, off)
		w := written{span.Span{Start: off, End: min(off+int64(len(p)), whole.End)}, now, appends && off == d.head.Size}
		bytes, files := pages(w.Len())+2*page, int64(1) // at most, with the journal's growth
		if k := d.chunks[whole.Start]; k != nil && k.Local.Covers(w.Start, w.End) {
			bytes, files = 0, 0
		} else if k != nil && len(k.Local) > 0 {
			files = 0
		}
		v := d.view
		d.mu.Unlock()
		if v == nil { // it was set aside, so the write is about to be refused
			bytes = 0
		}
		if bytes > 0 {
			if err := v.reserve(ctx, bytes, files); err != nil {
				d.mu.Lock()
				defer d.mu.Unlock()
				return cmp.Or(d.staging.refused, err) // refused blocks are why no room came
			}
		}
		err := d.storeInChunk(p[:w.Len()], w, whole)
		if bytes > 0 {
			v.account.Add(-bytes)
		}
		if err != nil {
			return err
		}
		p, off = p[w.Len():], w.End
	}
	return nil
}

// storeInChunk lets go of Draft.mu while it copies, so that a slow disk holds up no stat.
func (d *Draft) storeInChunk(p []byte, w written, whole span.Span) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	k, err := d.admitLocked(w, whole)
	if err != nil {
		return err
	}
	if d.writer.open != nil && d.writer.open.chunk != k {
		d.writer.closeFile()
	}
	// The file is this call's alone meanwhile, so that nobody closes it under the write.
	f, sums := d.writer.open, k.sums()
	d.writer.open, d.writer.busy = nil, k
	fresh := len(k.Local) == 0
	d.mu.Unlock()
	f, err = d.put(f, k, fresh, p, w.Start-k.Start)
	sums.add(p, w.Start-k.Start)
	d.mu.Lock()
	d.writer.open, d.writer.busy = f, nil

	if err = cmp.Or(err, d.usableLocked()); err != nil {
		d.writer.closeFile()
		k.Summed, k.prefix = false, prefixSums{}
		if fresh {
			d.c.drafts.Remove(d.fileOf(k))
		}
		return err
	}
	d.chunks[k.Start] = k
	return d.recordLocked(k, w, sums)
}

// admitLocked returns the chunk that w goes to, once it is ready to be changed.
func (d *Draft) admitLocked(w written, whole span.Span) (*chunk, error) {
	if err := cmp.Or(d.usableLocked(), d.staging.refused); err != nil {
		return nil, err
	}
	if _, allowed := life.Next(d.head.State, w.event()); !allowed && w.Time != 0 {
		return nil, errRebased
	}
	k := d.chunks[whole.Start]
	if k == nil {
		return &chunk{Start: whole.Start}, nil
	}
	if k.dropped() {
		return nil, errDropped
	}
	// The length of a growing chunk must count nothing but written bytes.
	if end := k.end(); d.growing == k && (w.Start > end || w.Time == 0) {
		if err := d.saveLocked(); err != nil {
			return nil, err
		}
	}
	k.cancelUpload()
	return k, nil
}

// put writes p at off in k's file, which it opens if f is nil. It returns the open file, if it has one.
func (d *Draft) put(f *openChunk, k *chunk, fresh bool, p []byte, off int64) (*openChunk, error) {
	if f == nil {
		flags := unix.O_WRONLY // without O_CREAT, so that a file that was removed is noticed
		if fresh {
			flags |= unix.O_CREAT | unix.O_TRUNC
		}
		file, err := d.c.drafts.Open(d.fileOf(k), flags)
		if err != nil {
			return nil, err
		}
		f = &openChunk{chunk: k, file: file}
		if !fresh {
			if f.length, _, err = file.Stat(); err != nil {
				return f, d.c.drafts.Failure(d.fileOf(k), err)
			}
		}
	}
	if err := f.file.Put(p, off); err != nil {
		return f, d.c.drafts.Failure(d.fileOf(k), err)
	}
	f.length = max(f.length, off+int64(len(p)))
	return f, nil
}

// recordLocked applies a write whose bytes are in k's file, and tells the journal if it must.
func (d *Draft) recordLocked(k *chunk, w written, sums runningSums) error {
	now, before := time.Unix(0, w.Time), d.head.State
	whole := chunkAt(d.head.Unit, k.Start)
	wasFull, rewrites := k.Dirty.Covers(whole.Start, whole.End), k.Dirty.Covers(w.Start, w.End)
	extends := d.growing == k && w.Start == k.end()
	repeats := rewrites && k.Block == "" && !k.Summed && now.Sub(d.writer.recorded).Abs() < staleTime

	d.noteLocked(w)
	k.setSums(sums)
	d.chargeChunkLocked(k)
	sequential := w.Start == d.writer.next
	d.writer.next = w.End

	inDoubt := d.log.Size() == 0
	if w.Time == 0 || d.head.State != before || inDoubt || !extends && !repeats {
		r := record{Write: &w}
		if w.Time != 0 && sequential && w.End == k.Start+d.writer.open.length {
			r.Growing = &k.Start
		}
		if err := d.appendLocked(r); err != nil {
			return err
		}
		if d.writer.recorded = now; r.Growing != nil {
			d.growing = k
		}
	}
	if w.Time != 0 {
		// Only a write that fills the chunk or reaches its end sends it, or a database
		// would send a block for each page that it changes.
		filled := (!wasFull || w.End == whole.End) && k.Dirty.Covers(whole.Start, whole.End)
		for _, due := range d.staging.queue.wrote(w.Span, d.head.Unit, rewrites, k, filled) {
			d.stageLocked(due)
		}
	}
	return nil
}

// catchUp applies the writes that a chunk took after the journal's last record,
// which said that it is growing.
func (d *Draft) catchUp(start int64) error {
	k := d.chunks[start]
	if k == nil || len(k.Local) == 0 {
		return journal.ErrDamaged
	}
	var length int64
	var modified time.Time
	err := d.c.drafts.With(d.fileOf(k), unix.O_RDONLY, func(f folder.File) (err error) {
		length, modified, err = f.Stat()
		return err
	})
	if errors.Is(err, unix.ENOENT) { // reading its bytes will fail, so it is never published
		return nil
	} else if err != nil {
		return err
	}
	if end := min(start+length, chunkAt(d.head.Unit, start).End); end > k.end() {
		// None of these writes changed the phase or the condition.
		k.Dirty.Add(k.end(), end)
		k.Local.Add(k.end(), end)
		k.Summed, d.head.Size = false, max(d.head.Size, end)
		if modified.After(d.head.Time) {
			d.head.Time = modified
		}
	}
	d.growing = k
	return nil
}
