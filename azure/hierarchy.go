package azure

import (
	"context"
	"errors"
	"net/http"
	"net/url"
)

// Hierarchical reports whether the account has real directories. Unless the
// options said, the service is asked once. A refusal counts as no, and so does
// an outage, but only until the next call.
func (c *Client) Hierarchical(ctx context.Context) bool {
	if known := c.hierarchical.Load(); known != nil {
		return *known
	}
	// Others share the answer, so the request must outlive this caller.
	shared := context.WithoutCancel(ctx)
	select {
	case <-c.detection.DoChan("", func() (any, error) { return nil, c.detectHierarchy(shared) }):
	case <-ctx.Done():
	}
	return c.knownHierarchical()
}

func (c *Client) detectHierarchy(ctx context.Context) error {
	if c.hierarchical.Load() != nil {
		return nil
	}
	header, err := c.do(ctx, accountRequest())
	if !errors.Is(err, ErrUnavailable) {
		c.hierarchical.Store(new(header.Get("X-Ms-Is-Hns-Enabled") == "true"))
	}
	return err
}

func (c *Client) knownHierarchical() bool {
	known := c.hierarchical.Load()
	return known != nil && *known
}

// Rename moves a file or a directory of a hierarchical account in one step. If
// dst exists it gives ErrChanged, unless replace is set; a directory replaces
// only an empty one.
func (c *Client) Rename(ctx context.Context, src, dst string, replace bool) (err error) {
	if replace { // the service would break the destination's lease
		if target, err := c.stat(ctx, dst); err == nil && target.Locked {
			return &failure{kind: ErrLeased, what: describe("rename", dst)}
		} else if err != nil && !errors.Is(err, ErrNotFound) {
			return err
		}
	}
	for range maxRounds {
		// The source is pinned, so that a retry cannot move a later writer's file.
		var source version
		if source, err = c.stat(ctx, src); err != nil {
			return err
		}
		var d doubt
		err = c.rename(ctx, source.Blob, dst, replace, &d)
		if err == nil || statusOf(err) == 0 || errors.Is(err, ErrUnavailable) {
			return err
		}
		if d.raised() {
			if moved, err := c.moved(ctx, source.Blob, dst); moved || err != nil {
				return err
			}
		}
		if !errors.Is(err, errSource) {
			return err
		}
	}
	return recast(err, errSource, ErrChanged)
}

func (c *Client) rename(ctx context.Context, src *Blob, dst string, replace bool, d *doubt) error {
	r := &request{
		kind: "rename", method: http.MethodPut, name: dst, dfs: true, fenced: true, doubt: d,
		query:  url.Values{"mode": {"legacy"}}, // "posix" would move src into an existing directory
		header: http.Header{"x-ms-source-if-match": quotedETag(src.ETag)},
		prepare: func(_ context.Context, auth *authorizer, req *http.Request) error {
			source := escapePath("/" + c.container + "/" + src.Name)
			if auth.sas != nil {
				source += "?" + auth.sas.Encode()
			}
			req.Header["x-ms-rename-source"] = []string{source}
			return nil
		},
	}
	if !replace {
		r.header["If-None-Match"] = []string{"*"}
	}
	header, err := c.do(ctx, r)
	if err == nil && header.Get("X-Ms-Continuation") != "" {
		return &failure{kind: errRefused, what: describe("rename", src.Name), cause: "only a part was renamed, so the account has no hierarchical namespace; mount it without --use-adls"}
	}
	return err
}

// moved reports whether a rename whose reply was lost took place.
func (c *Client) moved(ctx context.Context, src *Blob, dst string) (bool, error) {
	if err := c.checkSource(ctx, src); !errors.Is(err, errSource) {
		return false, err
	}
	arrived, err := c.stat(ctx, dst)
	if errors.Is(err, ErrNotFound) {
		return false, nil
	}
	return err == nil && arrived.Size == src.Size && arrived.Token() == src.Token(), err
}
