package tree

import (
	"errors"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"blobfused/azure"
	"blobfused/internal/fate"
	"blobfused/internal/origin"
	"blobfused/internal/testbed"
)

func noError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// mover is a tree on an in-process origin, since moves use the whole client.
type mover struct {
	*Tree
	t     *testing.T
	proxy *testbed.Proxy
	store *testbed.Store
}

func newMover(t *testing.T, names ...string) *mover {
	o, err := origin.Start()
	noError(t, err)
	t.Cleanup(o.Close)
	o.Add("c")
	m := &mover{t: t}
	m.proxy, err = o.NewProxy()
	noError(t, err)
	t.Cleanup(m.proxy.Close)
	m.store, err = o.Store("c")
	noError(t, err)
	for _, name := range names {
		noError(t, m.store.Put(t.Context(), name, []byte(name), nil))
	}
	client, err := azure.NewPool().Client(azure.Options{
		Endpoint: m.proxy.Endpoint(), Account: testbed.DevAccount.Name, Container: "c",
		Credential: azure.Credential{Kind: "key", Key: testbed.DevAccount.Key}, Log: slog.New(slog.DiscardHandler),
	})
	noError(t, err)
	m.Tree = New(client, newRig(t, defaults()).changes, defaults())
	return m
}

func (m *mover) wantBlobs(want ...string) {
	m.t.Helper()
	objects, err := m.store.List(m.t.Context(), "")
	noError(m.t, err)
	var got []string
	for _, o := range objects {
		got = append(got, o.Name)
	}
	if !slices.Equal(got, want) {
		m.t.Errorf("storage holds %q, want %q", got, want)
	}
}

var refuse = testbed.Fail(http.StatusForbidden, "AuthorizationPermissionMismatch")

func TestFileMovesOnlyAsTheVersionThatWasSeen(t *testing.T) {
	m := newMover(t, "a")
	move := func(seen *azure.Blob, again bool) error {
		_, _, err := m.MoveFile(t.Context(), FileMove{From: seen, Ino: 7, To: "b", Replayed: again})
		return err
	}
	old, err := m.client.Stat(t.Context(), "a")
	noError(t, err)
	noError(t, m.store.Put(t.Context(), "a", []byte("theirs"), nil))
	if err := move(old, false); !errors.Is(err, azure.ErrChanged) {
		t.Errorf("moving an old version: %v", err)
	}
	m.wantBlobs("a")

	current, err := m.client.Stat(t.Context(), "a")
	noError(t, err)
	m.proxy.Inject(testbed.Rule{Kinds: []testbed.Kind{testbed.Delete}, Name: "a", Do: refuse})
	if err := move(current, false); !errors.Is(err, azure.ErrDenied) {
		t.Errorf("moving what may not be deleted: %v", err)
	}
	m.wantBlobs("a")

	m.proxy.Heal()
	noError(t, move(current, false))
	noError(t, move(current, true)) // as a new worker repeats it
	m.wantBlobs("b")
}

func TestReplayedMoveStoresTheNewNameOnlyWithProofThatItHasNot(t *testing.T) {
	overwrite := func(m *mover) {
		b, err := m.client.Stat(m.t.Context(), "b")
		noError(m.t, err)
		_, err = m.client.Put(m.t.Context(), "b", strings.NewReader("later"), 5, b.Props, azure.Condition{ETag: b.ETag})
		noError(m.t, err)
	}
	otherTool := func(m *mover) { noError(m.t, m.store.Put(m.t.Context(), "b", []byte("later"), nil)) }
	for name, c := range map[string]struct {
		copied    bool // by the earlier worker
		then      func(*mover)
		want      string // in "b"
		overtaken bool
		unproved  bool
	}{
		"not begun":                  {want: "a"},
		"copied":                     {copied: true, want: "a"},
		"copied, then a mount wrote": {copied: true, then: overwrite, want: "later", overtaken: true},
		"copied, then a tool wrote":  {copied: true, then: otherTool, want: "later", unproved: true},
		"not begun, a mount wrote":   {then: overwrite, want: "later", unproved: true},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMover(t, "a", "b")
			src, err := m.client.Stat(t.Context(), "a")
			noError(t, err)
			old, err := m.client.Stat(t.Context(), "b")
			noError(t, err)
			move := FileMove{From: src, Ino: 7, To: "b", Old: old, Replace: true, Replayed: true}
			if c.copied {
				_, err = m.copyTo(t.Context(), src, move.Ino, move.To, azure.Condition{ETag: old.ETag, Replaces: old})
				noError(t, err)
			}
			if c.then != nil {
				c.then(m)
			}
			_, overtaken, err := m.MoveFile(t.Context(), move)
			if conflict, ok := errors.AsType[*azure.Conflict](err); c.unproved && ok && conflict.Fate == fate.Unknown {
				m.wantBlobs("a", "b")
			} else if c.unproved || err != nil || overtaken != c.overtaken {
				t.Errorf("got overtaken %v and error %v", overtaken, err)
			} else {
				m.wantBlobs("b")
			}
			if got, err := m.store.Get(t.Context(), "b"); string(got) != c.want {
				t.Errorf("b holds %q (%v), want %q", got, err, c.want)
			}
		})
	}
}

func TestRefusedDirectoryMoveIsTakenBack(t *testing.T) {
	m := newMover(t, "d/a", "d/b")
	move := DirMove{From: "d", To: "e", Moved: func(*azure.Blob, *azure.Blob) {}}
	m.proxy.Inject(testbed.Rule{Name: "e/b", Do: refuse})
	if err := m.MoveDir(t.Context(), move); !errors.Is(err, azure.ErrDenied) || errors.Is(err, ErrSplit) {
		t.Errorf("got %v", err)
	}
	m.wantBlobs("d/a", "d/b")
	if _, err := m.Empty(t.Context(), "d/"); !errors.Is(err, azure.ErrNotEmpty) {
		t.Errorf("the full directory: %v", err)
	}

	m.proxy.Heal()
	move.Before = time.Now().Add(-time.Hour) // so every blob belongs to a later use of the name
	noError(t, m.MoveDir(t.Context(), move))
	m.wantBlobs("d/a", "d/b")

	move.Before = time.Time{}
	noError(t, m.MoveDir(t.Context(), move))
	m.wantBlobs("e/a", "e/b")
	_, err := m.Empty(t.Context(), "d/")
	noError(t, err)
}
