package index

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	bolt "go.etcd.io/bbolt"
	"golang.org/x/sys/unix"

	"blobfused/cache/internal/folder"
)

const (
	// The pages of bbolt's mapping count as the process's memory once they have
	// been read, and the kernel maps up to 64 KiB for each. So a file above mappedSize
	// is unmapped after each page of a scan, and after every mappedChanges changes.
	mappedSize    = 16 << 20
	mappedChanges = 256
	// parkAfter is how long the file stays open unused. An idle cache thus takes no
	// memory, and does not keep its disk from being made read-only.
	parkAfter = 5 * time.Second
)

var bucketName = []byte("index")

// file is the bbolt database. It turns a fault in a damaged one into an error.
type file struct {
	dir  *folder.Folder
	name string
	size atomic.Int64

	// writing is held across a transaction that writes, and to close db.
	writing sync.Mutex

	// mu is held to begin a read. A panic there leaves bbolt's own locks held, so
	// nobody may begin another.
	mu     sync.Mutex
	db     *bolt.DB // nil before the first commit, while parked, and after close
	handle *os.File
	tree   *tree // of db's last commit; nil without db, after damage, or if the bucket is too small for a page of its own
	parked bool
	used   bool // since the timer last fired
	timer  *time.Timer
	damage error
}

func openFile(dir *folder.Folder, name string) *file {
	f := &file{dir: dir, name: name}
	f.mu.Lock()
	defer f.mu.Unlock()
	db, handle, err := f.open(0)
	if err == nil {
		f.attachLocked(db, handle)
	} else if !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.EBADF) {
		f.damage = err
	}
	return f
}

// guard calls use, and returns its panic or its memory fault as damage.
func guard(use func()) (damage error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			damage = fmt.Errorf("it is damaged: %v", cause)
		}
	}()
	use()
	return nil
}

func (f *file) open(flags int) (db *bolt.DB, handle *os.File, err error) {
	fd, err := f.dir.Open(f.name, unix.O_RDWR|flags)
	if err != nil {
		return nil, nil, err
	}
	handle = os.NewFile(uintptr(fd), f.name)
	damage := guard(func() {
		db, err = bolt.Open(f.name, 0, &bolt.Options{
			OpenFile:     func(string, int, os.FileMode) (*os.File, error) { return handle, nil },
			Timeout:      2 * time.Second, // for the file's lock
			FreelistType: bolt.FreelistMapType,
			NoStatistics: true,
		})
	})
	if err == nil && damage == nil {
		damage = checkLength(db, handle)
	}
	if err = errors.Join(damage, err); err != nil {
		_ = handle.Close()
		if flags&unix.O_CREAT != 0 {
			f.dir.Remove(f.name) // half made
		}
		return nil, nil, err
	}
	// A killed worker can keep its descriptors until the next has answered a request, and with
	// them this lock, which would cost the whole cache. The keeper lets one worker write at a
	// time, unless a stalled disk holds up a dead one's last write. That would be damage like any other.
	_ = unix.Flock(int(fd), unix.LOCK_UN) // it cannot fail on an open descriptor
	db.AllocSize = 256 << 10
	return db, handle, nil
}

// checkLength closes a file that was cut short. bbolt would open it, and map less than its pages span.
func checkLength(db *bolt.DB, handle *os.File) error {
	err := db.View(func(tx *bolt.Tx) error {
		info, err := handle.Stat()
		if err == nil && info.Size() < tx.Size() {
			return errors.New("it was cut short")
		}
		return err
	})
	if err != nil {
		_ = db.Close() // nothing was written
	}
	return err
}

func (f *file) attachLocked(db *bolt.DB, handle *os.File) {
	f.db, f.handle, f.timer = db, handle, time.AfterFunc(parkAfter, f.park)
	f.measureLocked()
	f.renewTreeLocked()
}

// renewTreeLocked must be called after every change of db and every commit. The function that
// it returns waits for the old tree's readers: call it before the next commit, or before closing the file.
func (f *file) renewTreeLocked() (wait func()) {
	old := f.tree
	if f.tree = nil; f.db != nil && f.damage == nil {
		f.damage = guard(func() {
			_ = f.db.View(func(tx *bolt.Tx) error { // without a tree, get asks bbolt
				if b := tx.Bucket(bucketName); b != nil && b.Root() != 0 {
					f.tree = &tree{read: folder.File(f.handle.Fd()).FillNear, pageSize: f.db.Info().PageSize, root: uint64(b.Root())}
				}
				return nil
			})
		})
	}
	if old == nil {
		return func() {}
	}
	return old.readers.Wait
}

func (f *file) measureLocked() {
	var st unix.Stat_t
	if f.db == nil || unix.Fstat(int(f.handle.Fd()), &st) != nil {
		return
	}
	f.size.Store(st.Size)
	if st.Nlink == 0 && f.damage == nil {
		f.damage = errors.New("it was removed")
	}
}

// useLocked opens a parked file again. A failure is damage, whatever its cause:
// changes that are made while the records cannot be read must not reach them.
func (f *file) useLocked() {
	if f.used = true; !f.parked || f.damage != nil {
		return
	}
	f.parked = false
	db, handle, err := f.open(0)
	if f.damage = err; err == nil {
		f.attachLocked(db, handle)
	}
}

func (f *file) park() {
	f.writing.Lock()
	defer f.writing.Unlock()
	f.mu.Lock()
	defer f.mu.Unlock()
	f.measureLocked()
	switch {
	case f.db == nil || f.damage != nil:
	case f.used:
		f.used = false
		f.timer.Reset(parkAfter)
	default:
		db := f.db
		f.db, f.parked = nil, true
		wait := f.renewTreeLocked()
		wait()
		_ = db.Close() // all that it holds was synced by its commits
	}
}

// check says what is wrong with the file.
func (f *file) check() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.useLocked()
	f.measureLocked()
	return f.damage
}

func (f *file) fail(damage error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.damage == nil {
		f.damage = damage
	}
}

// get returns a key's value, or nil.
func (f *file) get(key []byte) (value []byte) {
	f.mu.Lock()
	f.useLocked()
	t := f.tree
	if t == nil || f.damage != nil {
		f.mu.Unlock()
		f.view(func(b *bolt.Bucket) { value = unseal(key, b.Get(key)) })
		return value
	}
	t.readers.Add(1)
	f.mu.Unlock()
	damage := guard(func() { value = t.lookup(key) })
	t.readers.Done()
	if damage != nil {
		f.fail(damage)
	}
	return value
}

// scan calls read with a cursor.
func (f *file) scan(read func(*bolt.Cursor)) {
	f.view(func(b *bolt.Bucket) {
		read(b.Cursor())
		f.unmapPages(b.Tx())
	})
}

// view calls read, unless the file is missing, empty or damaged.
func (f *file) view(read func(*bolt.Bucket)) {
	var tx *bolt.Tx
	f.mu.Lock()
	f.useLocked()
	if f.db != nil && f.damage == nil {
		f.damage = guard(func() { tx, _ = f.db.Begin(false) })
	}
	f.mu.Unlock()
	if tx == nil {
		return
	}
	damage := guard(func() {
		defer func() { _ = tx.Rollback() }()
		if b := tx.Bucket(bucketName); b != nil {
			read(b)
		}
	})
	if damage != nil {
		f.fail(damage)
	}
}

// unmapPages must stay within the mapping, which covers the file: it would zero any memory beyond.
func (f *file) unmapPages(tx *bolt.Tx) {
	if size := min(tx.Size(), f.size.Load()); size > mappedSize {
		_, _, _ = unix.Syscall(unix.SYS_MADVISE, tx.DB().Info().Data, uintptr(size), unix.MADV_DONTNEED)
	}
}

// update runs one transaction, and makes the file if there is none.
func (f *file) update(write func(*bolt.Bucket) error) (err error) {
	f.writing.Lock()
	defer f.writing.Unlock()
	f.mu.Lock()
	f.useLocked()
	db, damage := f.db, f.damage
	f.mu.Unlock()
	if damage != nil {
		return damage
	}
	if db == nil {
		var handle *os.File
		if db, handle, err = f.open(unix.O_CREAT); err != nil {
			return err
		}
		f.mu.Lock()
		f.attachLocked(db, handle)
		f.mu.Unlock()
	}
	damage = guard(func() {
		err = db.Update(func(tx *bolt.Tx) error {
			b, err := tx.CreateBucketIfNotExists(bucketName)
			if err != nil {
				return err
			}
			return write(b)
		})
	})
	if damage != nil {
		f.fail(damage)
	}
	f.mu.Lock()
	f.measureLocked()
	wait := f.renewTreeLocked()
	f.mu.Unlock()
	wait()
	return errors.Join(damage, err)
}

func (f *file) close() {
	f.writing.Lock()
	defer f.writing.Unlock()
	f.mu.Lock()
	db, damage := f.db, f.damage
	f.db, f.parked = nil, false
	if f.timer != nil {
		f.timer.Stop()
	}
	wait := f.renewTreeLocked()
	f.mu.Unlock()
	wait()
	f.size.Store(0)
	switch {
	case db == nil:
	case damage != nil: // a panic may have left its locks held, and then it never closes
		go func() { _ = guard(func() { _ = db.Close() }) }()
	default:
		_ = db.Close() // all that it holds was synced by its commits
	}
}
