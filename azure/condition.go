package azure

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"net/http"
	"time"
)

// maxRounds bounds a forced write's race against other writers.
const maxRounds = 32

// Condition guards a write.
type Condition struct {
	// ETag is the version to replace. Empty means that there must be no blob.
	ETag string

	// Force lets the last writer win: on a conflict the write is tried again on
	// the current version. It is still never blind. If an earlier try may have
	// landed and the blob is now someone else's and no older than that try, the
	// call succeeds without writing and returns their Blob. An exclusive client
	// ignores Force.
	Force bool

	// Token is stored with the blob. A conflict with a blob that has it is a
	// success whose reply was lost, so it must differ for different contents.
	// Empty means a random one.
	Token string
}

// Token returns the token of the write that made b, if one of ours did.
func (b *Blob) Token() string { return b.Meta.value(keyToken) }

// Follows reports whether b was made from old by Copy or SetMetadata.
func (b *Blob) Follows(old *Blob) bool { return b.Size == old.Size && b.Token() == old.successor() }

func (b *Blob) successor() string {
	sum := sha256.Sum256([]byte(b.ETag + "\x00" + b.Name))
	return hex.EncodeToString(sum[:12])
}

func (c *Client) forces(cond Condition) bool { return cond.Force && c.lease.Load() == nil }

// write is one conditional replacement of a blob, over all its rounds.
type write struct {
	client *Client
	want   Blob // the result, but for its version
	etag   string
	force  bool
	doubt  doubt

	// crowded is set if a name with no blob was reported as taken. Azurite does
	// so where blocks are staged, to all but a block list.
	crowded bool
}

func (c *Client) newWrite(name string, size int64, p Props, cond Condition) (*write, error) {
	if cond.Token == "" {
		cond.Token = rand.Text()
	}
	p, err := p.sendable(cond.Token)
	if err != nil {
		return nil, &failure{kind: err, what: describe("write", name)}
	}
	return &write{client: c, want: Blob{Name: name, Size: size, Props: p}, etag: cond.ETag, force: c.forces(cond)}, nil
}

// send makes the request that publishes the blob, under the current condition.
func (w *write) send(ctx context.Context, r *request) (*Blob, http.Header, error) {
	r.method, r.name, r.fenced, r.doubt = http.MethodPut, w.want.Name, true, &w.doubt
	w.want.Meta.addTo(r.header)
	if w.etag == "" {
		r.header["If-None-Match"] = []string{"*"}
	} else {
		r.header["If-Match"] = quotedETag(w.etag)
	}
	header, err := w.client.do(ctx, r)
	if err != nil {
		return nil, nil, err
	}
	b := w.want
	b.stamp(header)
	return &b, header, nil
}

// run repeats round until the blob is ours, or the conflict is real.
func (w *write) run(ctx context.Context, round func() (*Blob, error)) (b *Blob, err error) {
	for range maxRounds {
		b, err = round()
		err = recast(err, ErrNotFound, ErrChanged)
		conflict := errors.Is(err, ErrChanged)
		suspect := conflict || errors.Is(err, errSource) || (w.doubt.raised() && statusOf(err) != 0 && !errors.Is(err, ErrUnavailable))
		if !suspect {
			return b, err
		}
		current, statErr := w.client.stat(ctx, w.want.Name)
		switch {
		case errors.Is(statErr, ErrNotFound):
			if !conflict || (w.etag != "" && !w.force) {
				return nil, err
			}
			w.crowded, w.etag = w.etag == "", ""
		case errors.Is(statErr, ErrDenied):
			return nil, err
		case statErr != nil:
			return nil, statErr
		case w.made(current) && current.unfinished():
			return w.client.awaitCopy(ctx, current)
		case w.made(current):
			return current.Blob, nil
		case !w.force || current.ETag == w.etag:
			return nil, err
		case w.client.overtaken(w.doubt, current.Blob):
			return current.Blob, nil
		case !conflict:
			return nil, err
		case current.Type != "":
			return nil, &failure{kind: ErrImmutable, what: describe("write", w.want.Name)}
		default:
			w.etag, w.doubt = current.ETag, doubt{}
		}
	}
	return nil, err
}

// made also compares sizes, since other tools keep metadata when they edit.
func (w *write) made(v version) bool {
	token := w.want.Token()
	return token != "" && v.Token() == token && (v.Size == w.want.Size || v.unfinished())
}

// overtaken reports whether current may have come after a try of ours that
// landed unseen.
func (c *Client) overtaken(d doubt, current *Blob) bool {
	return d.raised() && !current.Modified.Before(c.clock.at(d.since).Truncate(time.Second))
}
