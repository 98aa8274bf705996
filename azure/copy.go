package azure

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blob"
	"golang.org/x/sync/errgroup"

	"blobfused/azure/internal/wire"
	"blobfused/internal/blockid"
	"blobfused/internal/fate"
)

const (
	copyBlockSize = 8 << 20
	copyStreams   = 16
	// usualIDLength is that of blobfuse2 and rclone too.
	usualIDLength = 16
	// cleanupTimeout bounds the tidying that follows a failed or abandoned call.
	cleanupTimeout = 3 * time.Second
)

// Copy makes dst a copy of src, with src's content headers, tier, index tags and
// encryption scope, and the metadata m. The result Follows src. The service
// copies the bytes, or if it refuses to they pass through this machine. A blob
// that is replaced is never seen empty. Copy gives ErrNotFound if src has been
// replaced or deleted, and ErrChanged if cond fails.
func (c *Client) Copy(ctx context.Context, src *Blob, dst string, m Metadata, cond Condition) (*Blob, error) {
	cond.Token = src.successor()
	p := src.Props
	p.Meta = m
	w, err := c.newWrite(dst, src.Size, p, cond)
	if err != nil {
		return nil, err
	}
	w.want.Type, w.want.MD5 = src.Type, src.MD5
	if err := w.keepTags(ctx, src.Name); err != nil {
		return nil, err
	}
	b, err := w.run(ctx, func() (*Blob, error) { return w.copy(ctx, src) })
	return b, wire.Recast(err, wire.ErrSource, ErrNotFound)
}

// CopyFate finds out what became of a Copy that a dead process may have begun, and
// returns what dst holds now, or nil. replaces is the version that the copy was to
// replace, or nil. A forced copy may have gone on to a later version, so another write
// in that place is no proof that it missed.
func (c *Client) CopyFate(ctx context.Context, src *Blob, dst string, replaces *Blob) (fate.Fate, *Blob, error) {
	now, err := c.stat(ctx, dst)
	if errors.Is(err, ErrNotFound) {
		now, err = version{}, nil
	}
	switch {
	case err != nil:
		return fate.Unknown, nil, err
	case now.etag() == (version{Blob: replaces}).etag():
		return fate.Pending, now.Blob, nil
	case now.Blob == nil:
		return fate.Unknown, nil, nil
	case now.unfinished() && now.Token() == src.successor():
		b, err := c.awaitCopy(ctx, now)
		if err != nil {
			return fate.Unknown, nil, err
		}
		return fate.Current, b, nil
	}
	// No copy of src can have been sent before src was written.
	f, err := c.Fate(ctx, fate.Attempt{Name: dst, Token: src.successor(), Sent: src.Modified, Size: src.Size, MD5: src.MD5}, now.Blob)
	if f == fate.Superseded && replaces != nil && namesToken(replaces.Meta, src.successor()) {
		f = fate.Unknown
	}
	return f, now.Blob, err
}

// copy uses Copy Blob where that is safe, and else builds the copy from blocks.
func (w *write) copy(ctx context.Context, src *Blob) (*Blob, error) {
	c := w.client
	// Copy Blob takes neither a scope nor a key, but only it keeps a blob's type.
	encrypted := c.wire.CustomerKey() != nil
	suits := src.Type != "" || src.Scope == "" && !c.copyRefused.recent()
	if w.etag == "" && !w.onlyStaged && suits && !encrypted {
		b, err := w.copyBlob(ctx, src)
		if !copyRefused(err) || src.Type != "" || w.doubt.Raised() {
			return b, err
		}
	}
	if src.Type != "" {
		return nil, &wire.Failure{Kind: ErrImmutable, What: wire.Describe("copy", src.Name), Cause: "an append or page blob can move only to a new name, and not under a customer-provided key"}
	}
	if src.Size == 0 { // no block is copied, so nothing else checks the source's ETag
		if err := c.checkSource(ctx, src); err != nil {
			return nil, err
		}
	}
	return w.assemble(ctx, func(ctx context.Context, id string, off, n int64) error {
		return c.stageFrom(ctx, w.want.Name, id, src, off, n)
	})
}

// copyBlob is only for a new name, as the service first empties the destination.
func (w *write) copyBlob(ctx context.Context, src *Blob) (*Blob, error) {
	c := w.client
	r := &wire.Request{Kind: "copy", Slow: true, Call: func(ctx context.Context, t *wire.Try) error {
		return errOf(t.Blob().StartCopyFromURL(ctx, t.Container().NewBlobClient(src.Name).URL(), &blob.StartCopyFromURLOptions{
			Metadata: sdkMetadata(w.want.Meta), Tier: w.tier(), BlobTags: w.tags, AccessConditions: ifMatch(w.etag),
			SourceModifiedAccessConditions: &blob.SourceModifiedAccessConditions{SourceIfMatch: quotedETag(src.ETag)},
		}))
	}}
	b, err := w.send(ctx, r)
	if err == nil && r.Header.Get("X-Ms-Copy-Status") != "success" {
		b, err = c.awaitCopy(ctx, version{Blob: b, copyID: r.Header.Get("X-Ms-Copy-Id"), copyStatus: "pending"})
		if errors.Is(err, ErrChanged) && !w.doubt.Raised() { // it may have finished before it was replaced
			w.doubt.Since = time.Now()
		}
	}
	// Neither a 412 nor a failed copy always says which side was at fault.
	if wire.StatusOf(err) == http.StatusPreconditionFailed || errors.Is(err, wire.ErrRefused) {
		if gone := c.checkSource(ctx, src); errors.Is(gone, wire.ErrSource) {
			return nil, gone
		}
	}
	return b, wire.Recast(err, ErrNotFound, wire.ErrSource)
}

// checkSource gives wire.ErrSource if src is no longer the current version.
func (c *Client) checkSource(ctx context.Context, src *Blob) error {
	current, err := c.stat(ctx, src.Name)
	if errors.Is(err, ErrNotFound) || (err == nil && current.ETag != src.ETag) {
		return &wire.Failure{Kind: wire.ErrSource, What: wire.Describe("copy", src.Name)}
	}
	return err
}

// awaitCopy follows a copy of ours to its end, and leaves no stub if it fails.
func (c *Client) awaitCopy(ctx context.Context, v version) (_ *Blob, err error) {
	defer func() {
		if err != nil {
			c.removeStub(ctx, v)
		}
	}()
	policy, what := &c.pool.wire.Timing, wire.Describe("copy to", v.Name)
	advanced := time.Now()
	for delay := policy.FirstDelay; v.copyStatus == "pending"; delay = min(2*delay, policy.MaxDelay) {
		if time.Since(advanced) > policy.Patience {
			return nil, &wire.Failure{Kind: ErrUnavailable, What: what, Cause: "the service's copy makes no progress"}
		}
		if err := wire.Sleep(ctx, delay); err != nil {
			return nil, err
		}
		next, err := c.stat(ctx, v.Name)
		if err != nil {
			return nil, wire.Recast(err, ErrNotFound, ErrChanged)
		}
		if next.copyID != v.copyID {
			return nil, &wire.Failure{Kind: ErrChanged, What: what}
		}
		if next.copyProgress != v.copyProgress {
			advanced = time.Now()
		}
		v = next
	}
	if v.unfinished() {
		return nil, &wire.Failure{Kind: wire.ErrRefused, What: what, Cause: "the service's copy ended as " + wire.PlainWord(v.copyStatus)}
	}
	return v.Blob, nil
}

// removeStub aborts a copy, and deletes the empty blob that it leaves.
func (c *Client) removeStub(ctx context.Context, v version) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
	defer cancel()
	if v.copyStatus == "pending" {
		// This fails if the copy has ended meanwhile, which the stat will show.
		_ = c.wire.Do(ctx, &wire.Request{Kind: "abort_copy", Name: v.Name, Fenced: true, Call: func(ctx context.Context, t *wire.Try) error {
			return errOf(t.Blob().AbortCopyFromURL(ctx, v.copyID, nil))
		}})
	}
	stub, err := c.stat(ctx, v.Name)
	if err == nil && stub.copyID == v.copyID && stub.unfinished() {
		err = c.Delete(ctx, v.Name, Condition{ETag: stub.ETag})
	}
	if err != nil && !errors.Is(err, ErrNotFound) {
		c.log.Warn("an unfinished copy may have left an empty blob", "blob", v.Name, "error", err)
	}
}

// assemble stages the whole blob with stage and commits it, starting again if
// another writer's blocks or commit get in the way.
func (w *write) assemble(ctx context.Context, stage func(ctx context.Context, id string, off, n int64) error) (b *Blob, err error) {
	const restarts = 3
	size, idLength := w.want.Size, usualIDLength
	for range restarts {
		limit := min(maxBlocks, int64(1)<<(8*min(idLength, 3)-1))
		blockSize := max(copyBlockSize, (size+limit-1)/limit)
		var blocks []Block
		taken, lineage := map[string]bool{}, blockid.NewLineage()
		group, staging := errgroup.WithContext(WithScope(ctx, w.want.Scope))
		group.SetLimit(copyStreams)
		for off := int64(0); off < size; off += blockSize {
			block := Block{ID: NewBlockID(idLength), Size: min(blockSize, size-off)}
			if idLength == blockid.Length { // by which readers know the copy's bytes again
				block.ID = blockid.New(lineage)
			}
			for taken[block.ID] { // another tool's IDs may be short enough to collide
				block.ID = NewBlockID(idLength)
			}
			taken[block.ID] = true
			blocks = append(blocks, block)
			group.Go(func() error {
				if err := staging.Err(); err != nil {
					return err
				}
				return stage(staging, block.ID, off, block.Size)
			})
		}
		if err = group.Wait(); err == nil {
			b, err = w.commit(ctx, blocks)
		}
		if errors.Is(err, ErrBlockIDLength) {
			found, err := w.client.StagedIDLength(ctx, w.want.Name)
			if err != nil {
				return nil, err
			}
			idLength = cmp.Or(found, usualIDLength)
		} else if !errors.Is(err, ErrBlocksLost) {
			break
		}
	}
	return b, err
}
