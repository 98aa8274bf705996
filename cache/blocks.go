package cache

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"

	"golang.org/x/sync/errgroup"

	"blobfused/azure"
)

// upload stages what the commit lacks, and returns its block list.
func (a *attempt) upload(ctx context.Context) ([]azure.Block, error) {
	if err := a.stageAll(ctx); err != nil {
		return nil, err
	}
	old, err := a.baseBlocks(ctx, a.view)
	if err != nil {
		return nil, err
	}
	a.mu.Lock()
	h := a.head
	l := layout{size: h.Size, baseLen: h.BaseLen, unit: h.Unit, dirty: a.dirtyLocked(), blocks: old}
	for _, k := range a.sortedLocked() {
		if k.Block != "" {
			l.staged = append(l.staged, piece{chunkAt(h.Unit, k.Start), staged, k.Block})
		}
	}
	a.mu.Unlock()
	pieces, err := l.plan()
	if err != nil {
		return nil, err
	}
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(maxBlockUploads)
	zeros := -1 // the piece whose block stands for all holes
	for i := range pieces {
		p := &pieces[i]
		if p.id != "" || p.source == fromZeros && zeros >= 0 || groupCtx.Err() != nil {
			continue
		}
		if p.source == fromZeros {
			zeros = i
		}
		group.Go(func() (err error) {
			p.id, err = a.send(groupCtx, a.view, h.Name, func(id string) error { return a.sendPiece(groupCtx, &h, *p, id) })
			return err
		})
	}
	if err := cmp.Or(group.Wait(), context.Cause(ctx)); err != nil {
		return nil, err
	}
	blocks := make([]azure.Block, len(pieces))
	for i, p := range pieces {
		if p.source == fromZeros {
			p.id = pieces[zeros].id
		}
		blocks[i] = azure.Block{ID: p.id, Size: p.Len(), Committed: p.source == committed}
	}
	return blocks, nil
}

func (a *attempt) sendPiece(ctx context.Context, h *head, p piece, id string) error {
	if p.source == fromBase && !a.standalone {
		// A firewall on the account can keep the service from reading its own blob.
		if err := a.view.client.StageFrom(ctx, h.Name, id, h.Base, p.Start, p.Len()); !errors.Is(err, azure.ErrDenied) {
			return err
		}
	}
	return a.view.client.Stage(ctx, h.Name, id, body{ctx, a.Draft, p.Start}, p.Len())
}

// baseBlocks returns the blocks of the base that a commit could use.
func (d *Draft) baseBlocks(ctx context.Context, v *View) ([]azure.Block, error) {
	if err := d.listing.enter(ctx); err != nil {
		return nil, err
	}
	defer d.listing.leave()
	d.mu.Lock()
	h, list := d.head, d.blocks
	d.mu.Unlock()
	if list.known || h.BaseLen == 0 {
		return list.blocks, nil
	}
	blocks, err := v.client.Blocks(ctx, h.Base)
	if err != nil {
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(blocks) > 0 && d.head.IDLength == 0 {
		id, _ := base64.StdEncoding.DecodeString(blocks[0].ID)
		d.head.IDLength = len(id)
	}
	if d.head.Base == h.Base {
		d.blocks, d.staging.ids = blockList{true, blocks}, nil
	}
	return blocks, nil
}
