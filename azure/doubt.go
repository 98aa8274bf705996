package azure

import (
	"context"
	"errors"
	"fmt"
	"time"

	"blobfused/azure/internal/format"
	"blobfused/azure/internal/wire"
	"blobfused/internal/fate"
)

// Conflict is the error of a write whose condition failed. It matches ErrChanged.
type Conflict struct {
	// Fate is Missed, or after a lost reply also Superseded or Unknown.
	Fate    fate.Fate
	Current *Blob // nil if there is no blob

	cause error
}

// NewConflict returns a Conflict whose cause matches ErrChanged.
func NewConflict(f fate.Fate, current *Blob, cause error) *Conflict {
	return &Conflict{Fate: f, Current: current, cause: cause}
}

func (c *Conflict) Error() string {
	switch c.Fate {
	case fate.Superseded:
		return fmt.Sprintf("the write was stored, but its reply was lost, and then: %v", c.cause)
	case fate.Unknown:
		return fmt.Sprintf("a reply was lost, and nothing proves whether the write was stored: %v", c.cause)
	}
	return c.cause.Error()
}

func (c *Conflict) Unwrap() error { return c.cause }

// Fate finds out what became of a write whose reply never came, given the blob
// that is there now, or nil. It gives ErrChanged if that is replaced meanwhile.
func (c *Client) Fate(ctx context.Context, a fate.Attempt, current *Blob) (fate.Fate, error) {
	if current == nil {
		return fate.Judge(a, nil)
	}
	return fate.Judge(a, &fate.Version{
		ETag: current.ETag, Token: current.Token(), MD5: current.MD5, Size: current.Size, Modified: c.NamedBy(current),
		History: historyOf(current.Meta),
		BlockIDs: func() ([]string, error) {
			blocks, err := c.Blocks(ctx, current)
			return idsOf(blocks), err
		},
	})
}

// NamedBy returns a time by which a version surely had its name. That is its
// Last-Modified, except that a rename in a hierarchical account keeps that time. There
// it counts only if the inode number shows that a mount wrote the blob under this name.
func (c *Client) NamedBy(b *Blob) time.Time {
	if c.knownHierarchical() && b.Meta.Inode(b.Name) == 0 {
		return c.Now()
	}
	return b.Modified
}

func historyOf(m Metadata) fate.History { return fate.History(m.value(format.KeyHistory)) }

// namesToken reports whether a blob was made by the write with that token, or descends from it.
// A copy's token depends on its source alone. So if the version that it replaces names
// that token already, as after a rename that failed half way, the token proves nothing.
func namesToken(m Metadata, token string) bool {
	return token != "" && (m.value(format.KeyToken) == token || historyOf(m).HasToken(token))
}

func idsOf(blocks []Block) []string {
	ids := make([]string, len(blocks))
	for i, block := range blocks {
		ids[i] = block.ID
	}
	return ids
}

// begin describes the request that is about to publish the blob, and enters it
// in the blob's history and the caller's journal.
func (w *write) begin() {
	a := fate.Attempt{Name: w.want.Name, ETag: w.etag, Token: w.want.Token(), Sent: w.client.Now(), Size: w.want.Size, MD5: w.want.MD5}
	if w.doubt.Raised() {
		a.Sent = w.attempt.Sent
	}
	// Without a journal, the token may be that of an earlier run, which staged other blocks.
	if len(w.blocks) > 0 && w.journal != nil {
		a.Blocks = fate.Digest(idsOf(w.blocks))
	}
	for _, block := range w.blocks {
		const randomEnough = 16 // characters of base64
		if !block.Committed && len(block.ID) >= randomEnough {
			a.NewBlock = block.ID
		}
	}
	w.attempt = a

	w.want.Meta = w.want.Meta.without(format.KeyHistory)
	if w.etag != "" {
		history := historyOf(w.replaces).Next(w.replaces.value(format.KeyToken), a)
		w.want.Meta = released(w.want.Meta.stored().WithHistory(string(history)))
	}
	if w.journal != nil {
		w.journal.Sending(a)
	}
}

// judge returns the blob that is there now, and the fate of the last attempt.
func (w *write) judge(ctx context.Context) (current version, f fate.Fate, err error) {
	for range maxRounds {
		current, err = w.client.stat(ctx, w.want.Name)
		if errors.Is(err, ErrNotFound) {
			current, err = version{}, nil
		}
		ours := current.Blob != nil && w.want.Token() != "" && current.Token() == w.want.Token()
		switch {
		case err != nil:
			return current, fate.Unknown, err
		case ours && current.unfinished():
			return current, fate.Current, nil
		case current.etag() == w.etag:
			return current, fate.Pending, nil
		case !ours && !w.doubt.Raised():
			return current, fate.Missed, nil
		case !ours && namesToken(w.replaces, w.want.Token()):
			return current, fate.Unknown, nil
		}
		if f, err = w.client.Fate(ctx, w.attempt, current.Blob); !errors.Is(err, ErrChanged) {
			return current, f, err
		}
	}
	return current, fate.Unknown, nil
}

func (v version) etag() string {
	if v.Blob == nil {
		return ""
	}
	return v.ETag
}

// writtenAfterDelete is for a delete of the version etag that found current instead. It
// reports whether current may have been written after a try that landed unseen.
func (c *Client) writtenAfterDelete(d wire.Doubt, etag string, current *Blob) bool {
	if !d.Raised() {
		return false
	}
	a := fate.Attempt{Name: current.Name, ETag: etag, Sent: c.Now().Add(-time.Since(d.Since))}
	f, _ := fate.Judge(a, &fate.Version{ETag: current.ETag, Modified: c.NamedBy(current), History: historyOf(current.Meta)}) // it fetches nothing
	return f == fate.Unknown
}
