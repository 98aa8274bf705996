package cache

import (
	"context"
	"errors"
	"strings"

	"blobfused/azure"
)

// adopt looks at what is in storage now. If that is a commit of this draft
// whose reply was lost, it becomes the base: it holds the old base's bytes
// wherever the draft does.
func (d *Draft) adopt(ctx context.Context) (now *azure.Blob, ours bool, err error) {
	d.mu.Lock()
	v, h := d.view, d.head
	d.mu.Unlock()
	if now, err = v.client.Stat(ctx, h.Name); errors.Is(err, azure.ErrNotFound) {
		return nil, false, nil
	} else if err != nil {
		return nil, false, err
	}
	// Another tool's edit keeps the metadata, and so the token of the base.
	if !strings.HasPrefix(now.Token(), d.id) || h.Base != nil && now.Token() == h.Base.Token() {
		return now, false, nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.head.Base == h.Base {
		d.head.Base, d.head.Exclusive = now, false
		d.reader, d.blocks = nil, blockList{}
		_ = d.saveLocked() // a new worker that misses this finds the token again
	}
	return now, true, nil
}

// Settle finds out whether a commit whose reply never came has landed.
func (d *Draft) Settle(ctx context.Context) error {
	d.mu.Lock()
	unknown := d.head.Tried && d.view != nil
	d.mu.Unlock()
	if !unknown {
		return nil
	}
	_, _, err := d.adopt(ctx)
	return err
}

// rebased says whether a read of the base failed only because we replaced it.
func (d *Draft) rebased(ctx context.Context, old *Reader, failure error) bool {
	if !errors.Is(failure, azure.ErrChanged) || d.Settle(ctx) != nil {
		return false
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.head.Base != nil && d.head.Base.ETag != old.blob.ETag
}
