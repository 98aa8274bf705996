package cache

import (
	"testing"

	"blobfused/cache/internal/store"
	"blobfused/internal/origin"
)

// A block that has been read and stored gives its buffer to the next, unless it is on loan.
func TestBorrowedBytesOutlastOtherReads(t *testing.T) {
	f, other := origin.NewFile("f", 2*mib+5), origin.NewFile("other", 16*mib)
	b := newReadBed(t, 64*mib, f, other)
	v := b.mount(containerSAS("a"))
	const off = 2*mib - store.BlockSize - 7
	loan, err := v.Reader(b.blob("f")).Borrow(t.Context(), off, mib)
	must(t, err)
	defer loan.Return()
	must(t, b.readAll(v, b.blob("f")))
	must(t, b.readAll(v, b.blob("other")))

	got := make([]byte, loan.Len())
	if n := loan.CopyTo(got); int64(n) != f.Size-off || len(loan.Parts) != 3 || !f.Matches(got, off) {
		t.Errorf("the loan has %d bytes in %d parts, or wrong ones", n, len(loan.Parts))
	}
}
