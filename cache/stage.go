package cache

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"

	"blobfused/azure"
	"blobfused/cache/internal/life"
	"blobfused/cache/internal/sched"
	"blobfused/internal/blockid"
)

// staging is the state of a draft's background uploads. Draft.mu guards it.
type staging struct {
	ctx     context.Context // ends when the blocks on their way are no longer wanted
	cancel  context.CancelFunc
	running int
	idle    chan struct{}   // closed when running is 0
	failed  error           // the last failure
	refused error           // one that trying again will not mend
	ids     map[string]bool // in use under the draft's name
	queue   stageQueue
}

// sending is a chunk's upload, queued or running.
type sending struct {
	cancel context.CancelFunc
	ticket *sched.Ticket
}

func (s *staging) abandon() {
	if s.cancel != nil {
		s.cancel()
	}
	s.ctx, s.cancel, s.failed, s.refused = nil, nil, nil, nil
}

// blockList is the committed blocks of a draft's base.
type blockList struct {
	known  bool
	blocks []azure.Block
}

// unstageLocked forgets the staged blocks whose bytes are still here.
func (d *Draft) unstageLocked() (changed []*chunk) {
	d.staging.abandon()
	for _, k := range d.chunks {
		if k.Block != "" && !k.dropped() {
			k.Block = ""
			changed = append(changed, k)
		}
	}
	return changed
}

// stageLocked starts uploading k if all of it is new.
func (d *Draft) stageLocked(k *chunk) {
	v, s, whole := d.view, &d.staging, chunkAt(d.head.Unit, k.Start)
	if v == nil || d.head.Phase == life.Unlinked || d.usableLocked() != nil || s.refused != nil || d.unverified ||
		k.sending != nil || k == d.writer.busy || k.Block != "" || !k.Dirty.Covers(whole.Start, whole.End) {
		return
	}
	if s.ctx == nil {
		s.ctx, s.cancel = context.WithCancel(v.ctx)
	}
	if s.running++; s.running == 1 {
		s.idle = make(chan struct{})
	}
	ctx, cancel := context.WithCancel(azure.WithScope(s.ctx, d.head.Props.Scope))
	mine := &sending{cancel, v.flow.Submit(sched.Request{Direction: sched.Up, Bytes: whole.Len(), Guess: true})}
	k.sending = mine
	name, sum, ended := d.head.Name, k.prefix.wire, v.transfer()
	if file := d.fileOf(k); k.Start >= keptInMemory {
		v.spawn(func() { d.c.pageOut(file, ctx.Done()) }) // the upload's end cancels ctx
	}
	v.spawn(func() {
		defer ended()
		defer cancel()
		var id string
		err := runTicket(ctx, mine.ticket, func(scheduled context.Context) (err error) {
			id, err = d.sendBlock(ctx, v, name, blockid.NewLineage(), func(id string) error {
				return v.stage(scheduled, name, id, body{ctx, d, whole.Start}, whole.Len(), sum)
			})
			return err
		})
		v.noteStall(err)
		d.mu.Lock()
		defer d.mu.Unlock()
		if k.sending == mine {
			k.sending = nil
		}
		if ctx.Err() == nil { // else the chunk has changed, or the draft no longer wants it
			d.stagedLocked(k, id, err)
		}
		if s.running--; s.running == 0 {
			close(s.idle)
		}
	})
}

// stagedLocked applies the result of a chunk's upload.
func (d *Draft) stagedLocked(k *chunk, id string, err error) {
	s := &d.staging
	switch {
	case err == nil && len(id) == len(azure.NewBlockID(d.head.IDLength)):
		k.Block = id
		_ = d.saveLocked(k) // a new worker that misses this sends the block again
	case errors.Is(err, azure.ErrDenied), errors.Is(err, azure.ErrLeased), errors.Is(err, azure.ErrImmutable),
		errors.Is(err, azure.ErrChanged) && d.losesToOthersLocked():
		s.failed, s.refused = err, err
	default:
		s.failed = err
	}
}

// stage uploads one block with a checksum. sum covers as much of it as has been summed already.
//
// The checksum is a CRC-64, as an MD5 costs more than all the rest of an upload.
// But an endpoint without TLS is an emulator, and Azurite computes a CRC-64 far
// more slowly than it checks an MD5.
func (v *View) stage(ctx context.Context, name, id string, block io.ReaderAt, size int64, sum wireSum) error {
	if strings.HasPrefix(v.c.place.Endpoint, "http:") {
		return v.client.Stage(ctx, name, id, block, size)
	}
	buf := buffers.Get().(*[bufferSize]byte)
	_, err := io.CopyBuffer(&sum, io.NewSectionReader(block, sum.length, size-sum.length), buf[:])
	buffers.Put(buf)
	if err != nil {
		return err
	}
	return v.client.StageSummed(ctx, name, id, block, size, binary.LittleEndian.AppendUint64(nil, sum.crc))
}

// startUploads starts the uploads that could make room, and says whether the draft as
// a whole is on its way.
func (d *Draft) startUploads() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.staging.failed == nil || errors.Is(d.staging.failed, azure.ErrUnavailable) {
		for _, k := range d.chunks {
			d.stageLocked(k)
		}
	}
	return d.view != nil && d.head.Phase.Whole()
}

// stageAll uploads every whole chunk, and waits for them.
func (d *Draft) stageAll(ctx context.Context) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	s := &d.staging
	for s.failed = s.refused; ; {
		for _, k := range d.sortedLocked() {
			d.stageLocked(k)
			if k.sending != nil {
				k.sending.ticket.Promote()
			}
		}
		if s.running == 0 {
			return s.failed
		}
		idle := s.idle
		d.mu.Unlock()
		select {
		case <-idle:
		case <-ctx.Done():
		}
		d.mu.Lock()
		if err := cmp.Or(context.Cause(ctx), s.failed); err != nil {
			return err
		}
	}
}

// losesToOthersLocked reports whether a changed blob means that the commit will fail.
func (d *Draft) losesToOthersLocked() bool {
	h := &d.head
	return !h.Condition.Wins() && !h.Condition.Appends() && len(h.Attempts) == 0
}

// sendBlock stages one block under a new ID. All IDs of a blob have one length, so
// it falls in with whatever another tool has left there.
//
// ctx must not be a scheduled request's. A listing that backed off would give up
// its slot to requests that wait for that very listing.
func (d *Draft) sendBlock(ctx context.Context, v *View, name, lineage string, put func(id string) error) (string, error) {
	if _, err := d.baseBlocks(ctx, v); err != nil {
		d.mu.Lock()
		hopeless := !errors.Is(err, azure.ErrChanged) || d.losesToOthersLocked()
		d.mu.Unlock()
		if hopeless {
			return "", err
		}
	}
	for retried := false; ; retried = true {
		id, err := d.newID(lineage)
		if err == nil {
			err = put(id)
		}
		if !errors.Is(err, azure.ErrBlockIDLength) || retried {
			return id, err
		}
		length, lengthErr := v.client.StagedIDLength(ctx, name)
		if lengthErr != nil {
			return "", lengthErr
		}
		d.mu.Lock()
		d.head.IDLength = cmp.Or(length, d.head.IDLength)
		d.mu.Unlock()
	}
}

func (d *Draft) newID(lineage string) (string, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.head.IDLength = cmp.Or(d.head.IDLength, blockid.Length)
	if d.head.IDLength == blockid.Length {
		return blockid.New(lineage), nil
	}
	if d.head.IDLength >= blockid.Length/2 {
		return azure.NewBlockID(d.head.IDLength), nil
	}
	// Short IDs collide, so they are checked.
	if d.staging.ids == nil {
		d.staging.ids = map[string]bool{}
		for _, b := range d.blocks.blocks {
			d.staging.ids[b.ID] = true
		}
		for _, k := range d.chunks {
			d.staging.ids[k.Block] = true
		}
	}
	for range 10_000 {
		if id := azure.NewBlockID(d.head.IDLength); !d.staging.ids[id] {
			d.staging.ids[id] = true
			return id, nil
		}
	}
	return "", fmt.Errorf("%w: the blob's block IDs are %d bytes long, and have run out", azure.ErrTooLarge, d.head.IDLength)
}

// body is a draft from some offset on, for a request.
type body struct {
	ctx   context.Context
	draft *Draft
	start int64
}

func (b body) ReadAt(p []byte, off int64) (int, error) {
	n, _, err := b.draft.readAt(b.ctx, p, b.start+off)
	if err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}
