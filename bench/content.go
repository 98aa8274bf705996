package main

import (
	"bytes"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"math/rand/v2"
)

const (
	kib = 1 << 10
	mib = 1 << 20

	// chunk is the size of an application's read or write, as in cat and cp.
	chunk = 128 * kib
	// period is prime, so that a block in the wrong place never matches.
	period = 262139
)

// pattern is incompressible, and small enough to stay in the processor's cache:
// making and checking data must cost far less than moving it.
var pattern = func() []byte {
	p := make([]byte, period)
	_, _ = rand.NewChaCha8([32]byte{}).Read(p) // it never fails
	return append(p, p[:chunk]...)
}()

// file is a name, and the bytes that belong under it.
type file struct {
	name        string
	size, phase int64
}

func newFile(name string, size int64) file {
	h := fnv.New32a()
	h.Write([]byte(name))
	return file{name, size, int64(h.Sum32())}
}

// at returns the bytes from off: n of them, but at most a chunk and none past the end.
func (f file) at(off, n int64) []byte {
	return pattern[(f.phase+off)%period:][:max(0, min(n, chunk, f.size-off))]
}

func (f file) ReadAt(p []byte, off int64) (n int, err error) {
	for n < len(p) {
		data := f.at(off+int64(n), int64(len(p)-n))
		if len(data) == 0 {
			return n, io.EOF
		}
		n += copy(p[n:], data)
	}
	return n, nil
}

func (f file) section(off, n int64) *io.SectionReader {
	return io.NewSectionReader(f, off, min(n, f.size-off))
}

// writeTo writes the bytes from off to the end.
func (f file) writeTo(w io.Writer, off int64) error {
	for ; off < f.size; off += chunk {
		if _, err := w.Write(f.at(off, chunk)); err != nil {
			return err
		}
	}
	return nil
}

// reader reads through one buffer, so it serves one goroutine.
type reader struct {
	buffer [chunk]byte
	// lengthOnly is for warm reads, which are no slower than the comparison would be.
	lengthOnly bool
}

// expect reads r to its end, and fails unless that gives the n bytes of f at off.
func (c *reader) expect(r io.Reader, f file, off, n int64) error {
	for end := off + n; ; {
		got, err := r.Read(c.buffer[:])
		if !c.lengthOnly && !bytes.Equal(c.buffer[:got], f.at(off, int64(got))) {
			return fmt.Errorf("%s has wrong bytes between %d and %d", f.name, off, off+int64(got))
		}
		off += int64(got)
		switch {
		case errors.Is(err, io.EOF) && off != end:
			return fmt.Errorf("%s ends at byte %d instead of %d", f.name, off, end)
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
	}
}
