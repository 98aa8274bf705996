package cache

import (
	"crypto/rand"
	"errors"
	"fmt"
	"hash/crc32"

	"golang.org/x/sys/unix"

	"blobfused/cache/internal/folder"
	"blobfused/cache/internal/journal"
	"blobfused/cache/internal/span"
)

// errDisk marks a download that failed for want of a place to put it.
var errDisk = errors.New("cannot write to the cache, so reads bypass it")

// download fills one extent. Readers take its bytes as they arrive, and it goes
// on if they leave. Container.mu guards have, moved and err.
type download struct {
	reader   *Reader
	extent   *extent
	identity string
	file     folder.File
	promised *promise

	have  int64
	moved chan struct{} // closed when have or err changes; nil if nobody waits
	err   error
}

// fetch starts a download of the first gap that begins at s.Start, unless
// another one got there first. done is called in any case. It returns false if
// the cache has no room.
func (r *Reader) fetch(s span.Span, done func()) (dl *download, room bool) {
	c := r.view.c
	if !c.tryReserve(pages(s.Len()), 1) {
		done()
		return nil, false
	}
	e := &extent{Span: s, file: rand.Text()}
	dl = &download{reader: r, extent: e, identity: r.view.client.Identity()}
	e.download = dl
	c.mu.Lock()
	started := c.insertLocked(r.key, e)
	if !started {
		c.accountLocked(-pages(s.Len()), -1)
	}
	c.mu.Unlock()
	if !started {
		done()
		return nil, true
	}
	st, _ := c.clean.Space()
	dl.promised = c.disk.promisedOn(st.Fsid)
	dl.promised.bytes.Add(s.Len())
	dl.promised.files.Add(1)
	ended := c.transfer()
	r.view.spawn(func() {
		defer done()
		defer ended()
		dl.finish(dl.run())
	})
	return dl, true
}

func (dl *download) run() (err error) {
	v, e := dl.reader.view, dl.extent
	dl.file, err = v.c.clean.Open(e.file, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL)
	if dl.promised.files.Add(-1); err != nil {
		return fmt.Errorf("%w: %w", errDisk, err)
	}
	defer dl.file.Close()
	return v.client.Read(v.ctx, dl.reader.blob, e.Start, e.Len(), dl)
}

// Write takes the next bytes of the body.
func (dl *download) Write(p []byte) (int, error) {
	c, e := dl.reader.view.c, dl.extent
	if err := dl.file.Put(p, dl.have); err != nil {
		return 0, fmt.Errorf("%w: %s: %w", errDisk, c.clean.Path(), err)
	}
	dl.promised.bytes.Add(-int64(len(p)))
	sum := crc32.Update(e.sum, journal.Castagnoli, p)
	c.mu.Lock()
	defer c.mu.Unlock()
	e.sum = sum
	e.version.allow(dl.identity)
	// The last bytes are announced by finish, so that a reader who has had them
	// all finds the extent complete.
	if dl.have += int64(len(p)); dl.have < e.Len() {
		dl.wakeLocked()
	}
	return len(p), nil
}

func (dl *download) wakeLocked() {
	if dl.moved != nil {
		close(dl.moved)
		dl.moved = nil
	}
}

func (dl *download) finish(err error) {
	v, e := dl.reader.view, dl.extent
	dl.promised.bytes.Add(dl.have - e.Len())
	v.c.mu.Lock()
	if err == nil {
		if err = v.c.settleLocked(e, v.c.clean); err != nil {
			err = fmt.Errorf("%w: %w", errDisk, err)
		}
	}
	if err != nil {
		v.c.removeLocked(e)
		dl.reader.troubled.Store(true)
	}
	e.download, dl.err = nil, err
	dl.wakeLocked()
	v.c.mu.Unlock()
	if errors.Is(err, errDisk) {
		v.report(err)
	}
}
