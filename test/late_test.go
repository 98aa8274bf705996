package test

import (
	"bytes"
	"context"
	"io"
	"maps"
	"net/http"
	"sync"
	"time"

	"blobfused/internal/testbed"
)

// forbidLateChanges has storage finish a change whose sender is gone before it begins
// another. A busy Azurite can take seconds over one, and then create a file that has
// since been stored again and removed. No condition can prevent that, and
// docs/failures.md states it as a limit, so tests that kill at random leave it out.
func forbidLateChanges(b *Bed) {
	var mu sync.Mutex
	running := map[chan struct{}]context.Context{} // by the channel that its end closes
	b.Proxy.Use(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !testbed.Parse(r).Is(testbed.Changes...) {
				next.ServeHTTP(w, r)
				return
			}
			body, err := io.ReadAll(r.Body)
			if err != nil {
				panic(http.ErrAbortHandler)
			}
			ended := make(chan struct{})
			mu.Lock()
			earlier := maps.Clone(running)
			running[ended] = r.Context()
			mu.Unlock()
			defer func() {
				mu.Lock()
				defer mu.Unlock()
				delete(running, ended)
				close(ended)
			}()
			began := time.Now()
			for other, sender := range earlier {
				if sender.Err() != nil {
					<-other
				}
			}
			if waited := time.Since(began); waited > 300*time.Millisecond {
				b.t.Logf("a change waited %v for an abandoned one", waited.Round(time.Millisecond))
			}
			r = r.WithContext(context.WithoutCancel(r.Context()))
			r.Body = io.NopCloser(bytes.NewReader(body))
			next.ServeHTTP(w, r)
		})
	})
}
