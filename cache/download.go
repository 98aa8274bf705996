package cache

import (
	"context"
	"time"

	"blobfused/cache/internal/blocks"
	"blobfused/cache/internal/sched"
	"blobfused/cache/internal/store"
)

// download is one request for a run of blocks.
type download struct {
	*filler
	credential credential
	proved     bool            // the reply has shown that credential may read the blob
	rest       []*blocks.Block // those that are not yet whole
	filled     int             // bytes in the first of them
	began      time.Time       // when the first bytes arrived
}

func (f *filler) download(run []*blocks.Block) {
	r, v := f.reader, f.reader.view
	off := int64(run[0].Index()) * store.BlockSize
	n := min(int64(len(run))*store.BlockSize, r.blob.Size-off)
	f.downloads.Store(true)
	f.mu.Lock()
	ticket := v.flow.Submit(sched.Request{Direction: sched.Down, Bytes: n, Memory: n, Guess: f.guess && !f.wanted})
	f.tickets = append(f.tickets, ticket)
	f.mu.Unlock()
	v.downloads.Add(1)
	v.quietFiles.Store(0)
	v.spawn(func() {
		defer v.downloads.Add(-1)
		d := &download{filler: f, rest: run}
		var sent time.Time
		err := runTicket(v.ctx, ticket, func(ctx context.Context) error {
			if f.abandoned() {
				return errAgain
			}
			d.credential, sent = v.credential(), time.Now()
			if r.byID {
				return v.client.ReadVersion(ctx, r.blob, off, n, d)
			}
			return v.client.Read(ctx, r.blob, off, n, d)
		})
		if err == nil {
			v.c.speed.Observe(time.Now(), n, d.began.Sub(sent), time.Since(d.began))
		} else {
			r.downloadFailed.Store(true)
			v.refused(d.credential, err)
			v.c.disk.blocks.Fail(d.rest, err)
		}
	})
}

// abandoned says whether a guess should not be sent, because another of its
// reader's downloads failed while it was queued.
func (f *filler) abandoned() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.guess && !f.wanted && !f.warming && f.reader.downloadFailed.Load()
}

// AvailableBuffer is where the next bytes belong, so that they can be received there.
func (d *download) AvailableBuffer() []byte {
	buffer := d.reader.view.c.disk.blocks.Buffer(d.rest[0])
	return buffer[d.filled:d.filled:len(buffer)]
}

// Write takes the next bytes of the body.
func (d *download) Write(p []byte) (int, error) {
	v, total := d.reader.view, len(p)
	if d.began.IsZero() {
		d.began = time.Now()
	}
	if !d.proved && d.reader.allow(d.credential) {
		d.proved = true
		d.allowed.Store(&d.credential.identity)
		d.answered.Store(time.Now().UnixNano())
	}
	if !d.warming {
		v.client.Meter().Fetched(total)
	}
	for len(p) > 0 {
		buffer := v.c.disk.blocks.Buffer(d.rest[0])
		n := min(len(p), len(buffer)-d.filled)
		if &p[0] != &buffer[d.filled] { // else it was received in place
			copy(buffer[d.filled:], p)
		}
		p, d.filled = p[n:], d.filled+n
		if d.filled == len(buffer) {
			d.finish(d.rest[0], buffer)
			d.rest, d.filled = d.rest[1:], 0
		}
	}
	return total, nil
}

// finish queues a whole block for the disk, and gives it to its readers. The
// disk is skipped if it has fallen behind, or if the blob could never fit, since
// a pass over such a blob evicts each block before the next pass comes to it.
func (d *download) finish(b *blocks.Block, data []byte) {
	r, c := d.reader, d.reader.view.c
	table := c.disk.blocks
	tooLarge := d.streaming && r.blob.Size > c.limit.Load()
	if !d.loading && !tooLarge && table.HoldForDisk(b) {
		block := store.Block{File: r.file, Index: b.Index(), Data: data, Done: func(err error) { table.Stored(b, err == nil) }}
		if d.proved {
			block.Credential = d.credential.fileProof()
		}
		c.store.Put(block)
	}
	table.Publish(b, false)
}
