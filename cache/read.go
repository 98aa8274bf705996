package cache

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"blobfused/azure"
	"blobfused/cache/internal/folder"
	"blobfused/cache/internal/span"
)

const (
	// wholeFile is the size up to which one request fetches all of a blob.
	wholeFile = 1 << 20
	// minFetch costs about as much time as one byte does.
	minFetch = 128 << 10
	// kernelRetry is how soon the kernel repeats a read-ahead that failed. That
	// repeat fails at once, or a reader would wait for the deadline twice.
	kernelRetry = 100 * time.Millisecond
)

// Reader reads one version of a blob through the cache.
type Reader struct {
	view *View
	blob *azure.Blob
	key  versionKey

	proving  gate
	troubled atomic.Bool // a download failed, so do not speculate until one works
	timedOut atomic.Pointer[timeout]

	mu      sync.Mutex
	streams []stream // the most recent first
}

type timeout struct {
	err error
	off int64
	at  time.Time
}

// Reader returns a reader of b. It keeps track of sequential reads, so use one
// for the life of a file.
func (v *View) Reader(b *azure.Blob) *Reader {
	return &Reader{view: v, blob: b, key: keyOf(b), proving: newGate()}
}

// ReadAt fills p from off on, up to the end of the blob. If the blob was
// replaced and the bytes are not cached, it fails with azure.ErrChanged.
func (r *Reader) ReadAt(ctx context.Context, p []byte, off int64) (int, error) {
	p = p[:max(0, min(int64(len(p)), r.blob.Size-off))]
	if len(p) == 0 {
		return 0, nil
	}
	if last := r.timedOut.Swap(nil); last != nil && last.off == off && time.Since(last.at) < kernelRetry {
		return 0, last.err
	}
	if err := r.fill(ctx, p, off, r.follow(off, off+int64(len(p)))); err != nil {
		if errors.Is(err, azure.ErrUnavailable) {
			r.timedOut.Store(&timeout{err, off, time.Now()})
		}
		return 0, err
	}
	return len(p), nil
}

// fill reads all of p, and starts the read-ahead once its own bytes are asked for.
func (r *Reader) fill(ctx context.Context, p []byte, off int64, ahead window) error {
	c := r.view.c
	counter, total := &c.hits, int64(len(p))
	for misses := 0; len(p) > 0; {
		n, dl, err := r.take(ctx, p, off)
		if n == 0 && dl == nil && err == nil {
			room := false
			if misses++; misses <= 4 { // else the cache loses what we fetch
				dl, room = r.fetch(r.gap(off, off+int64(len(p))), func() {})
			}
			if !room {
				err = errDisk
			}
		}
		if err == nil {
			r.readAhead(ahead)
			ahead = window{}
		}
		if dl != nil {
			counter = &c.misses
			err = r.await(ctx, dl, off+int64(len(p)))
		}
		if errors.Is(err, errDisk) {
			counter, n = &c.misses, len(p)
			err = r.view.client.Read(ctx, r.blob, off, int64(n), bytes.NewBuffer(p[:0:n]))
		}
		if err != nil {
			return err
		}
		if n > 0 {
			p, off, misses = p[n:], off+int64(n), 0
		}
	}
	counter.Add(total)
	return nil
}

// gap returns what to fetch for a read that misses at off.
func (r *Reader) gap(off, end int64) span.Span {
	s := span.Span{Start: off, End: min(max(end, off+minFetch), r.blob.Size)}
	c := r.view.c
	c.mu.Lock()
	defer c.mu.Unlock()
	v := c.versions[r.key]
	if v == nil && r.blob.Size <= min(wholeFile, c.limit.Load()/4) {
		return span.Span{End: r.blob.Size}
	}
	_, gapEnd := v.at(off, s.End)
	s.End = max(gapEnd, off+1)
	return s
}

// take copies the cached bytes at off. If there are none, it returns the
// download that will bring them, if there is one.
func (r *Reader) take(ctx context.Context, p []byte, off int64) (int, *download, error) {
	c, identity := r.view.c, r.view.client.Identity()
	c.mu.Lock()
	v := c.versions[r.key]
	e, _ := v.at(off, off)
	if e == nil {
		c.mu.Unlock()
		return 0, nil, nil
	}
	p = p[:min(int64(len(p)), e.End-off)]
	dl := e.download
	if !v.allows(identity) && (dl == nil || dl.identity != identity) {
		c.mu.Unlock()
		if err := r.prove(ctx); err != nil {
			return 0, nil, err
		}
		return r.take(ctx, p, off)
	}
	if dl != nil && !dl.hasLocked(off+int64(len(p))) {
		c.mu.Unlock()
		return 0, dl, nil
	}
	if e.element != nil {
		c.lru.MoveToBack(e.element)
	}
	file, err := c.clean.Open(e.file, unix.O_RDONLY) // under the lock, as the file may be renamed
	c.mu.Unlock()
	if err == nil {
		err = e.read(file, p, off)
		file.Close()
	}
	if err == nil {
		return len(p), nil, nil
	}
	c.mu.Lock()
	if e.version != nil && e.download == nil {
		c.removeLocked(e)
	}
	c.mu.Unlock()
	r.view.report(fmt.Errorf("cached bytes of %q are lost, and will be fetched again: %w", r.blob.Name, err))
	return 0, nil, nil
}

func (e *extent) read(file folder.File, p []byte, off int64) error {
	e.verify.Do(func() {
		if e.suspect {
			sum, err := checksum(0, file, 0, e.Len())
			e.suspect = err != nil || sum != e.sum
		}
	})
	if e.suspect {
		return errors.New("the checksum is wrong")
	}
	return file.Fill(p, off-e.Start)
}

func (dl *download) hasLocked(end int64) bool {
	return end < dl.extent.End && dl.extent.Start+dl.have >= end
}

// await returns once dl has reached end, or is over. A failure counts only if it
// was our credential's.
func (r *Reader) await(ctx context.Context, dl *download, end int64) error {
	c := r.view.c
	for {
		c.mu.Lock()
		if dl.extent.download == nil || dl.hasLocked(end) {
			err := dl.err
			c.mu.Unlock()
			if err == nil {
				r.troubled.Store(false)
			} else if dl.reader.view == r.view {
				return err
			}
			return nil
		}
		if dl.moved == nil {
			dl.moved = make(chan struct{})
		}
		moved := dl.moved
		c.mu.Unlock()
		select {
		case <-moved:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// prove asks the service whether our credential may read the blob, before it is
// given bytes that another one fetched.
func (r *Reader) prove(ctx context.Context) error {
	if err := r.proving.enter(ctx); err != nil {
		return err
	}
	defer r.proving.leave()
	if _, allowed := r.holding(); allowed {
		return nil
	}
	_, err := r.stat(ctx)
	return err
}

// stat says whether the blob is still our version, and notes that we may read it.
func (r *Reader) stat(ctx context.Context) (same bool, err error) {
	c, identity := r.view.c, r.view.client.Identity()
	now, err := r.view.client.Stat(ctx, r.blob.Name)
	if errors.Is(err, azure.ErrNotFound) {
		return false, fmt.Errorf("%q was deleted: %w", r.blob.Name, azure.ErrChanged)
	} else if err != nil {
		return false, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.versions[r.key].allow(identity)
	return now.ETag == r.blob.ETag, nil
}

// Admit lets the view have b's cached bytes, as an earlier worker had found it may.
func (v *View) Admit(b *azure.Blob) {
	key, identity := keyOf(b), v.client.Identity()
	v.c.mu.Lock()
	defer v.c.mu.Unlock()
	v.c.versions[key].allow(identity)
}

// holding returns how many of the blob's bytes are cached or on their way, and
// whether our credential may have them.
func (r *Reader) holding() (n int64, allowed bool) {
	c, identity := r.view.c, r.view.client.Identity()
	c.mu.Lock()
	defer c.mu.Unlock()
	v := c.versions[r.key]
	if v == nil {
		return 0, false
	}
	for _, e := range v.extents {
		n += e.Len()
	}
	return n, v.allows(identity)
}

// Cached says whether reading the whole blob would need no new request.
func (r *Reader) Cached() bool {
	n, allowed := r.holding()
	return n == r.blob.Size && (allowed || n == 0)
}

// Confirm fails with azure.ErrChanged if reading the blob would. For a blob of
// which nothing is cached, it costs only the request that the first read needs.
func (r *Reader) Confirm(ctx context.Context) error {
	if n, _ := r.holding(); n == 0 || n == r.blob.Size {
		var first [1]byte
		return r.fill(ctx, first[:min(1, r.blob.Size)], 0, window{})
	}
	same, err := r.stat(ctx)
	if err == nil && !same {
		err = fmt.Errorf("%q was replaced: %w", r.blob.Name, azure.ErrChanged)
	}
	return err
}
