package inode

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// The file is a header (magic, then where the live part starts) and frames. A
// frame is a length and the records of one Flush, so a kill loses all of them
// or none. Compacting appends a snapshot and moves the start.
const (
	magic      = "bfinode1"
	headerSize = 16
	slack      = 1 << 20
)

// keptBuffer is the largest buffer that the next frame reuses. A snapshot is written
// in frames that fit it, so that it makes no garbage.
const keptBuffer = 64 << 10

type log struct {
	file       *os.File
	pending    []byte // the frame being built
	start, end int64
	snapshot   int64 // the size of the last one
	behind     bool  // a frame was lost, so the next must be a snapshot
}

func (l *log) add(numbers ...uint64) {
	if len(l.pending) == 0 {
		l.pending = append(l.pending, 0, 0, 0, 0)
	}
	for _, n := range numbers {
		l.pending = binary.AppendUvarint(l.pending, n)
	}
}

func (l *log) text(texts ...string) {
	for _, s := range texts {
		l.add(uint64(len(s)))
		l.pending = append(l.pending, s...)
	}
}

func (l *log) write() error {
	frame := l.pending
	if l.pending = l.pending[:0]; cap(frame) > keptBuffer {
		l.pending = nil
	}
	if len(frame) == 0 {
		return nil
	}
	binary.LittleEndian.PutUint32(frame, uint32(len(frame)-4))
	if _, err := l.file.WriteAt(frame, l.end); err != nil {
		l.behind = true
		return errors.Join(err, l.file.Truncate(l.end))
	}
	l.end += int64(len(frame))
	return nil
}

// restart makes the frames from start on the whole log.
func (l *log) restart(start int64) error {
	if _, err := l.file.WriteAt(binary.LittleEndian.AppendUint64([]byte(magic), uint64(start)), 0); err != nil {
		return err
	}
	l.start, l.snapshot, l.behind = start, l.end-start, false
	if start == headerSize {
		return nil
	}
	return unix.Fallocate(int(l.file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, headerSize, start-headerSize)
}

// read returns the whole frames, and cuts off a torn one.
func (l *log) read() (frames [][]byte, err error) {
	size, err := l.file.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, err
	}
	if size == 0 {
		l.end = headerSize
		return nil, l.restart(headerSize)
	}
	var header [headerSize]byte
	if _, err := l.file.ReadAt(header[:], 0); err != nil {
		return nil, err
	}
	l.start = int64(binary.LittleEndian.Uint64(header[len(magic):]))
	if string(header[:len(magic)]) != magic || l.start < headerSize || l.start > size {
		return nil, fmt.Errorf("the inode table has the unknown format %q", header[:len(magic)])
	}
	data := make([]byte, size-l.start)
	if _, err := l.file.ReadAt(data, l.start); err != nil {
		return nil, err
	}
	for l.end = l.start; len(data) >= 4; {
		n := 4 + int(binary.LittleEndian.Uint32(data))
		if n > len(data) {
			break
		}
		frames, data, l.end = append(frames, data[4:n]), data[n:], l.end+int64(n)
	}
	return frames, l.file.Truncate(l.end)
}

// decoder reads what add and text wrote. Past the end it yields zeros.
type decoder struct {
	data []byte
	bad  bool
}

func (d *decoder) number() uint64 {
	n, size := binary.Uvarint(d.data)
	if size <= 0 {
		d.data, d.bad = nil, true
		return 0
	}
	d.data = d.data[size:]
	return n
}

// count reads a number of things that each take at least a byte.
func (d *decoder) count() int {
	n := d.number()
	if n > uint64(len(d.data)) {
		d.data, d.bad = nil, true
		return 0
	}
	return int(n)
}

func (d *decoder) text() string {
	n := d.count()
	s := string(d.data[:n])
	d.data = d.data[n:]
	return s
}

// texts reads a count, and that many texts.
func (d *decoder) texts() (texts []string) {
	for range d.count() {
		texts = append(texts, d.text())
	}
	return texts
}
