package azure

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"strings"

	"blobfused/azure/internal/format"
	"blobfused/azure/internal/wire"
	"blobfused/internal/fate"
)

// maxRounds bounds a forced write's race against other writers.
const maxRounds = 32

// Condition guards a write.
type Condition struct {
	// ETag is the version to replace. Empty means that there must be no blob.
	ETag string

	// Force lets the last writer win: on a conflict the write is tried again on
	// the current version. It is still never blind. After a lost reply it goes on
	// only with proof that the earlier try did not land. With proof that it did,
	// and that another write came later, the call succeeds and returns their
	// Blob. An exclusive client ignores Force.
	Force bool

	// Token is stored with the blob. A conflict with a blob that has it is a
	// success whose reply was lost, so it must differ for different contents.
	// Empty means a random one.
	Token string

	// Replaces, if set, is the version that ETag names, whose history the write
	// carries on. Otherwise the history is taken from the write's own metadata.
	Replaces *Blob
	// Journal, if set, is told of each request that may publish the blob.
	Journal fate.Journal
}

// Token returns the token of the write that made b, if one of ours did.
func (b *Blob) Token() string { return b.Meta.value(format.KeyToken) }

// Follows reports whether b was made from old by a copy or a change of metadata.
func (b *Blob) Follows(old *Blob) bool {
	return b.Size == old.Size && strings.HasPrefix(b.Token(), old.successor())
}

// successor begins the token of a blob that is made from b by a copy or a change of metadata.
func (b *Blob) successor() string {
	sum := sha256.Sum256([]byte(b.ETag + "\x00" + b.Name))
	return hex.EncodeToString(sum[:12])
}

// forces reports whether the last writer may win, which it never may under a lease.
func (c *Client) forces(cond Condition) bool { return cond.Force && c.lease.Load() == nil }

// write is one conditional replacement of a blob. A round is one request to publish
// it, with that request's retries. A forced write starts a new round after a conflict.
type write struct {
	client *Client
	want   Blob   // the result, but for its version
	etag   string // the version to replace; empty for a new name
	force  bool
	doubt  wire.Doubt

	tags map[string]string // the index tags to send

	replaces Metadata // of the version that etag names
	blocks   []Block  // the list that is being committed, if one is
	attempt  fate.Attempt
	journal  fate.Journal

	// onlyStaged is set if a name with no blob was reported as taken. Azurite does
	// so if the name has uncommitted blocks, and then accepts only Put Block List.
	onlyStaged bool
}

func (c *Client) newWrite(name string, size int64, p Props, cond Condition) (*write, error) {
	if cond.Token == "" {
		cond.Token = rand.Text()
	}
	replaces := p.Meta
	if cond.Replaces != nil {
		replaces = cond.Replaces.Meta
	}
	p.Meta = p.Meta.without(format.KeyHistory)
	p, err := p.sendable(cond.Token)
	if err != nil {
		return nil, &wire.Failure{Kind: err, What: wire.Describe("write", name)}
	}
	return &write{
		client: c, want: Blob{Name: name, Size: size, Props: p},
		etag: cond.ETag, force: c.forces(cond), replaces: replaces, journal: cond.Journal,
	}, nil
}

// failed tells the journal that the request is over, if it surely did not land.
func (w *write) failed(ctx context.Context) {
	if w.journal != nil && !w.doubt.Raised() && ctx.Err() == nil {
		w.journal.Refused()
	}
}

// run repeats round until the blob is ours, or the conflict is real.
func (w *write) run(ctx context.Context, round func() (*Blob, error)) (b *Blob, err error) {
	for range maxRounds {
		b, err = round()
		err = wire.Recast(err, ErrNotFound, ErrChanged)
		conflict := errors.Is(err, ErrChanged)
		refusedAfterDoubt := w.doubt.Raised() && wire.StatusOf(err) != 0 && !errors.Is(err, ErrUnavailable)
		if !conflict && !refusedAfterDoubt && !errors.Is(err, wire.ErrSource) {
			return b, err
		}
		current, f, statErr := w.judge(ctx)
		switch {
		case errors.Is(statErr, ErrDenied):
			return nil, err
		case statErr != nil:
			return nil, statErr
		case f == fate.Current && current.unfinished():
			return w.client.awaitCopy(ctx, current)
		case f == fate.Current, f == fate.Superseded && w.force && current.Token() != w.want.Token():
			return current.Blob, nil
		case f == fate.Pending && conflict && w.etag == "":
			w.onlyStaged = true
		case f == fate.Pending, f == fate.Missed && !conflict:
			return nil, err
		case f != fate.Missed || !w.force:
			if !conflict {
				err = &wire.Failure{Kind: ErrChanged, What: wire.Describe("write", w.want.Name)}
			}
			return nil, &Conflict{Fate: f, Current: current.Blob, cause: err}
		case current.Blob == nil:
			w.etag, w.doubt, w.onlyStaged = "", wire.Doubt{}, false
		case current.Type != "":
			return nil, &wire.Failure{Kind: ErrImmutable, What: wire.Describe("write", w.want.Name)}
		default:
			w.etag, w.doubt, w.replaces = current.ETag, wire.Doubt{}, current.Meta
		}
	}
	return nil, err
}
