package azure

import (
	"context"
	"sync"
	"time"
)

const (
	// tokenTimeout allows for the Azure CLI's slow start.
	tokenTimeout = 20 * time.Second
	// tokenWait ends a try while the fetch goes on. It is below the time of a
	// mount's check, which would otherwise blame the silence on storage.
	tokenWait = 5 * time.Second
	// tokenMargin is how long before its end a token is replaced.
	tokenMargin = 5 * time.Minute
	// These keep a failing authority from being asked once for each request.
	tokenRetry   = 500 * time.Millisecond
	refreshRetry = 10 * time.Second
)

type token struct {
	value   string
	expires time.Time
}

// tokenCache fetches one token at a time, and only when requests need one. A
// token near its end is replaced behind the requests that still use it.
type tokenCache struct {
	fetch  tokenSource
	issuer string // for errors

	mu       sync.Mutex
	token    token
	err      error // of the last fetch
	fetched  time.Time
	next     time.Time     // no fetch starts before this while the token is good
	fetching chan struct{} // closed when the running fetch ends
}

func (c *tokenCache) get(ctx context.Context) (string, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now().Round(0) // by the wall clock, which also runs during a suspend
	if now.Before(c.token.expires) {
		if now.After(c.next) {
			c.start(ctx)
		}
		return c.token.value, nil
	}
	if c.err != nil && time.Since(c.fetched) < tokenRetry {
		return "", c.err
	}
	done := c.start(ctx)
	c.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, tokenWait)
	defer cancel()
	select {
	case <-done:
	case <-ctx.Done():
	}
	c.mu.Lock()
	if ctx.Err() != nil {
		return "", &failure{kind: ErrUnavailable, cause: "cannot get an access token: no answer in time from " + c.issuer}
	}
	return c.token.value, c.err
}

// start lets the fetch outlive the request that began it, as others wait for it.
func (c *tokenCache) start(ctx context.Context) <-chan struct{} {
	if c.fetching != nil {
		return c.fetching
	}
	c.fetching = make(chan struct{})
	go func() {
		ctx, cancel := context.WithTimeout(valueless{context.WithoutCancel(ctx)}, tokenTimeout)
		defer cancel()
		fresh, err := c.fetch(ctx)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.err, c.fetched = err, time.Now()
		c.next = c.fetched.Add(refreshRetry)
		if err == nil {
			c.token = fresh
			c.next = fresh.expires.Add(-min(tokenMargin, time.Until(fresh.expires)/2))
		}
		close(c.fetching)
		c.fetching = nil
	}()
	return c.fetching
}

// discard gives up the token that a try begun at that moment had refused.
func (c *tokenCache) discard(began time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.fetched.Before(began) {
		c.token.expires = time.Time{}
	}
}

// valueless keeps a try's connection trace away from the token's request.
type valueless struct{ context.Context }

func (valueless) Value(any) any { return nil }
