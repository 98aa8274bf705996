// Package index is an ordered map on disk, for what may be lost but never be wrong.
//
// It is a bbolt file behind a map of recent changes. A change shows at once and
// reaches the file a moment later, so no caller waits for an fsync. After a kill
// or a power loss the index is as it was after some whole Apply.
//
// bbolt does not check its pages. So every value carries a checksum of itself and
// its key, and reads as missing if that is wrong. A page that makes bbolt panic
// marks the whole index as damaged, and its owner starts a new one.
package index

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	bolt "go.etcd.io/bbolt"

	"blobfused/cache/internal/folder"
)

const (
	// commitDelay is how much of the recent changes a kill can lose.
	commitDelay = 200 * time.Millisecond
	// maxPending bounds the memory of a commit, which may rewrite a page for each change.
	maxPending = 4096
	// scanPage is how many entries a scan reads in one transaction.
	scanPage = 1024
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Changes maps keys to their new values. A nil value deletes the key.
type Changes map[string][]byte

// Index is safe for concurrent use.
type Index struct {
	file   *file
	report func(error)

	committing sync.Mutex // held across a commit

	mu       sync.RWMutex
	pending  Changes
	inCommit Changes // those of the commit under way
	timer    *time.Timer
	closed   bool
}

// Open opens the index in the file name, which is made at the first commit if it
// is missing. report is told of commits that fail in the background. If the file
// cannot be used, Damage says why.
func Open(dir *folder.Folder, name string, report func(error)) *Index {
	return &Index{file: openFile(dir, name), report: report, pending: Changes{}}
}

// Damage says why the index has to be replaced, if it has.
func (x *Index) Damage() error { return x.file.check() }

// Size is the length of the file.
func (x *Index) Size() int64 { return x.file.size.Load() }

func seal(key string, value []byte) []byte {
	return binary.BigEndian.AppendUint32(slices.Clip(value), checksum([]byte(key), value))
}

// unseal returns a copy of a stored value, or nil if it is damaged.
func unseal(key, stored []byte) []byte {
	n := len(stored) - crc32.Size
	if n < 0 || binary.BigEndian.Uint32(stored[n:]) != checksum(key, stored[:n]) {
		return nil
	}
	return append([]byte{}, stored[:n]...)
}

func checksum(key, value []byte) uint32 {
	return crc32.Update(crc32.Checksum(key, castagnoli), castagnoli, value)
}

// Get returns a key's value, or nil. The caller must not change it.
func (x *Index) Get(key string) []byte {
	x.mu.RLock()
	value, changed := x.pending[key]
	if !changed {
		value, changed = x.inCommit[key]
	}
	x.mu.RUnlock()
	if !changed {
		value = x.file.get([]byte(key))
	}
	return value
}

// Apply makes changes that a crash keeps or loses together. It does not wait for
// the disk, so a caller that makes many should call Throttle between them.
func (x *Index) Apply(changes Changes) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.closed || len(changes) == 0 {
		return
	}
	maps.Copy(x.pending, changes)
	if x.timer == nil {
		x.timer = time.AfterFunc(commitDelay, func() {
			if err := x.Commit(); err != nil {
				x.report(err)
			}
		})
	}
}

// Throttle commits if many changes are waiting.
func (x *Index) Throttle() error {
	x.mu.RLock()
	full := len(x.pending) >= maxPending
	x.mu.RUnlock()
	if !full {
		return nil
	}
	return x.Commit()
}

// Commit makes the changes so far outlast a power loss. If it fails, they stay in memory.
func (x *Index) Commit() error {
	x.committing.Lock()
	defer x.committing.Unlock()
	x.mu.Lock()
	if x.timer != nil {
		x.timer.Stop()
	}
	changes := x.pending
	x.pending, x.inCommit, x.timer = Changes{}, changes, nil
	x.mu.Unlock()
	if len(changes) == 0 {
		return nil
	}
	err := x.file.update(func(b *bolt.Bucket) (err error) {
		b.FillPercent = 0.9 // most keys arrive in order
		for i, key := range slices.Sorted(maps.Keys(changes)) {
			if i%mappedChanges == 0 {
				x.file.unmapPages(b.Tx())
			}
			if value := changes[key]; value == nil {
				err = b.Delete([]byte(key))
			} else {
				err = b.Put([]byte(key), seal(key, value))
			}
			if err != nil {
				break
			}
		}
		return err
	})
	x.mu.Lock()
	defer x.mu.Unlock()
	x.inCommit = nil
	if err != nil {
		maps.Copy(changes, x.pending)
		x.pending = changes
		return fmt.Errorf("cannot write the cache's index: %w", err)
	}
	return nil
}

// Scan calls visit for the keys that start with prefix, in order from the key
// from on, until it returns false. visit may change the index.
func (x *Index) Scan(prefix, from string, visit func(key string, value []byte) bool) {
	for from = max(from, prefix); ; {
		page, next := x.page(prefix, from)
		for _, key := range slices.Sorted(maps.Keys(page)) {
			if value := page[key]; value != nil && !visit(key, value) {
				return
			}
		}
		if next <= from { // which also ends a scan of damaged pages that are out of order
			return
		}
		from = next
	}
}

// page returns the entries from the key from up to next, which is empty at the end.
func (x *Index) page(prefix, from string) (page Changes, next string) {
	recent := Changes{}
	x.mu.RLock()
	for _, changes := range []Changes{x.inCommit, x.pending} {
		for key, value := range changes {
			if key >= from && strings.HasPrefix(key, prefix) {
				recent[key] = value
			}
		}
	}
	x.mu.RUnlock()
	page = Changes{}
	x.file.scan(func(c *bolt.Cursor) {
		k, stored := c.Seek([]byte(from))
		for n := 0; k != nil && len(k) <= bolt.MaxKeySize && strings.HasPrefix(string(k), prefix); n++ {
			if n == scanPage {
				next = string(k)
				return
			}
			page[string(k)] = unseal(k, stored)
			k, stored = c.Next()
		}
	})
	for key, value := range recent {
		if next == "" || key < next {
			page[key] = value
		}
	}
	return page, next
}

// Close commits, and releases the file. The index is empty from then on.
func (x *Index) Close() error {
	x.mu.Lock()
	x.closed = true
	x.mu.Unlock()
	err := x.Commit()
	x.Abandon()
	return err
}

// Abandon is Close without the commit, as if the process had been killed.
func (x *Index) Abandon() {
	x.committing.Lock()
	defer x.committing.Unlock()
	x.mu.Lock()
	x.closed, x.pending = true, Changes{}
	x.mu.Unlock()
	x.file.close()
}
