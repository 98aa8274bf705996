package azure

import (
	"context"
	"errors"
	"fmt"
)

// Check lists one entry under prefix, which every credential that can mount may
// do. Within 8 s it succeeds, or says what is wrong and what to do.
func (c *Client) Check(ctx context.Context, prefix string) error {
	err := c.probe(ctx, listRequest(Query{Prefix: prefix, Max: 1}, new(Page)))
	f, ok := errors.AsType[*failure](err)
	if !ok {
		return err
	}
	missing := errors.Is(f, ErrNotFound) || errors.Is(f, errNoContainer)
	switch {
	case missing && c.auth.Load().kind == kindAnonymous:
		f.kind, f.cause = errNoContainer, "the container does not exist or is not public; check its name, or give a credential"
	case missing:
		f.kind = errNoContainer
	case errors.Is(f, ErrBadName):
		f.cause = "the service does not know this address; check the endpoint, the account name and the container name"
	}
	return f
}

// probe sends a request that a person is waiting for, and so gives up early.
func (c *Client) probe(ctx context.Context, r *request) error {
	limit := c.pool.timing.check
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	r.hasty = true
	_, err := c.do(limited, r)
	if late, ok := errors.AsType[*interruption](err); ok && ctx.Err() == nil {
		if late.last == nil {
			return &failure{kind: ErrUnavailable, cause: fmt.Sprintf("no answer from %s in %v; check the endpoint, the network and any firewall", c.endpoint.Host, limit)}
		}
		err = late.last
	}
	if f, ok := errors.AsType[*failure](err); ok {
		f.what = ""
	}
	return err
}
