package cache

import "blobfused/cache/internal/blocks"

// Loan is bytes of a blob that are still in the cache's own memory, so that they
// can be passed on without a copy. They must not be changed, nor used after Return.
type Loan struct {
	Parts [][]byte // in order

	table *blocks.Table
	held  []*blocks.Block // one for each part, once they are ready
}

// Len is the number of bytes.
func (l Loan) Len() (n int) {
	for _, part := range l.Parts {
		n += len(part)
	}
	return n
}

// CopyTo copies the bytes to p, and returns their number.
func (l Loan) CopyTo(p []byte) (n int) {
	for _, part := range l.Parts {
		n += copy(p[n:], part)
	}
	return n
}

// Return ends the loan. Call it once.
func (l Loan) Return() {
	for i, b := range l.held {
		var used int
		if i < len(l.Parts) {
			used = len(l.Parts[i])
		}
		l.table.Release(b, int64(used))
	}
}
