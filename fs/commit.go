package fs

import (
	"context"
	"time"

	"blobfused/cache"
)

// commit stores a file's draft, and waits for that. The upload goes on if the
// caller leaves.
func (c *call) commit(n *node) (err error) {
	result := make(chan error, 1)
	c.locked(func() {
		switch file := n.Live.file; {
		case n.Failure != 0:
			result <- n.Failure
		case file == nil || !file.draft.State().Dirty:
			result <- nil
		default:
			c.name = file.draft.State().Name
			c.uploadLocked(n, result)
		}
	})
	select {
	case err = <-result:
		return err
	case <-c.Done():
		return context.Cause(c)
	}
}

// uploadClosed comes before a change to a file whose close was answered from
// local disk. The change reopens the draft, and a machine that is lost then would
// not publish it, so the closed file goes up first, unless storage is silent.
func (c *call) uploadClosed(n *node, file *draftState) error {
	for started := false; ; {
		if st := file.draft.State(); !st.Closed || !st.Acked || st.Size == 0 || st.Orphan || st.Kept != "" {
			return nil
		}
		failed := false
		c.locked(func() {
			if failed = file.yield == nil && (started || n.Live.file != file); !failed && file.yield == nil {
				started = true
				c.uploadLocked(n, nil)
			}
			file.giveWay()
		})
		if failed || c.client.Silence() >= outageAfter {
			return nil
		}
		select {
		case <-time.After(2 * time.Millisecond):
		case <-c.Done():
			return context.Cause(c)
		}
	}
}

// inDoubt picks a closed file whose commit may still be on its way, as from a
// worker that died. It could land after the file has been removed or renamed;
// once another has landed, it fails its condition.
func inDoubt(_ *node, st cache.State) bool { return st.Tried && st.Closed }

// storeFirst commits the files at or below a name that pick chooses.
func (c *call) storeFirst(dir uint64, segment string, pick func(*node, cache.State) bool) error {
	var files []*node
	c.locked(func() {
		if top := c.childLocked(dir, segment); top != nil && len(c.drafted) > 0 {
			walkLocked(top, "", func(n *node, _ string) {
				if file := n.Live.file; file != nil && pick(n, file.draft.State()) {
					file.giveWay()
					files = append(files, n)
				}
			})
		}
	})
	for _, n := range files {
		if err := c.commit(n); err != nil {
			return err
		}
	}
	return nil
}
