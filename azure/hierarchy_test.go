package azure

import (
	"net/http"
	"net/http/httptest"
	"syscall"
	"testing"

	"blobfused/internal/testbed"
)

func newHierarchy(t *testing.T, files ...string) *bed {
	b := newBed(t)
	b.proxy.ActHierarchical()
	for _, name := range files {
		_, err := b.put(name, name, Condition{})
		check(t, err)
	}
	return b
}

func TestHierarchyIsAskedForOnce(t *testing.T) {
	flat, refused, b := newBed(t), newHierarchy(t), newHierarchy(t)
	refused.once(testbed.AccountInfo, testbed.Fail(http.StatusForbidden, "AuthorizationPermissionMismatch"))
	for account, want := range map[*bed]bool{flat: false, refused: false, b: true} {
		told := account.client(func(o *Options) { o.Hierarchical = new(!want) })
		wantEqual(t, "answers", []bool{account.Hierarchical(b.ctx), account.Hierarchical(b.ctx), told.Hierarchical(b.ctx)}, []bool{want, want, !want})
		account.wantRequests(map[testbed.Kind]int{testbed.AccountInfo: 1})
	}
}

func TestRealDirectoriesAreListedAsBlobs(t *testing.T) {
	b := newHierarchy(t, "A-B", "A/x")
	wantEqual(t, "flat", b.names(Query{Flat: true}), []string{"A", "A/x", "A-B"})
	page, err := b.List(b.ctx, Query{})
	check(t, err)
	wantEqual(t, "prefixes", page.Prefixes, []string{"A/"})
	dir := page.Blobs[0]
	wantEqual(t, "the directory", []any{dir.Name, dir.ETag, dir.Meta.Attr().Mode}, []any{"A", b.current("A").ETag, uint32(syscall.S_IFDIR)})

	wantErr(t, b.Delete(b.ctx, "A", Condition{ETag: dir.ETag}), ErrNotEmpty)
	wantEqual(t, "deleting", b.DeleteAll(b.ctx, []*Blob{b.current("A/x"), b.current("A-B")}), nil)
	check(t, b.Delete(b.ctx, "A", Condition{ETag: dir.ETag}))
	b.wantBlobs(map[string]string{})
}

func TestRenameMovesATreeInOneRequest(t *testing.T) {
	for _, kind := range []string{kindKey, kindSAS} {
		b := newHierarchy(t, "a?%é/x", "a?%é/sub/y")
		if kind == kindSAS {
			b.Adopt(b.with(b.sas("racwdl")))
		}
		b.proxy.Reset()
		check(t, b.Rename(b.ctx, "a?%é", " b?#+ ", false))
		b.wantRequests(map[testbed.Kind]int{testbed.Stat: 1, testbed.Rename: 1})
		b.wantBlobs(map[string]string{" b?#+ ": "", " b?#+ /sub": "", " b?#+ /x": "a?%é/x", " b?#+ /sub/y": "a?%é/sub/y"})
	}
}

func TestRenameReplacesOnlyWhenAsked(t *testing.T) {
	b := newHierarchy(t, "a", "b", "full/x", "other/y")
	wantErr(t, b.Rename(b.ctx, "a", "b", false), ErrChanged)
	wantErr(t, b.Rename(b.ctx, "missing", "c", true), ErrNotFound)
	wantErr(t, b.Rename(b.ctx, "other", "full", true), ErrNotEmpty)
	check(t, b.Rename(b.ctx, "a", "b", true))
	check(t, b.Rename(b.ctx, "full/x", "x", true))
	check(t, b.Rename(b.ctx, "other", "full", true))
	b.wantBlobs(map[string]string{"b": "a", "x": "full/x", "full": "", "full/y": "other/y"})
}

func TestRenameSparesALeasedDestination(t *testing.T) {
	b := newHierarchy(t, "a", "b")
	_, err := b.store.Lease(b.ctx, "b")
	check(t, err)
	wantErr(t, b.Rename(b.ctx, "a", "b", true), ErrLeased)
	wantErr(t, b.Rename(b.ctx, "b", "c", true), ErrLeased)
	b.wantBlobs(map[string]string{"a": "a", "b": "b"})
}

func TestRenameWithALostReplyHappensOnce(t *testing.T) {
	for _, replace := range []bool{false, true} {
		b := newHierarchy(t, "a")
		b.once(testbed.Rename, testbed.DropReply)
		check(t, b.Rename(b.ctx, "a", "b", replace))
		b.once(testbed.Rename, testbed.AfterLanding(b.overwriting("b", "later"), testbed.Reset))
		check(t, b.Rename(b.ctx, "b", "c", replace))
		b.wantBlobs(map[string]string{"b": "later", "c": "a"})

		b.once(testbed.Rename, testbed.Reset)
		wantErr(t, b.Rename(b.ctx, "b", "c", false), ErrChanged)
	}
}

func TestOnlyRenameGoesToTheDataLakeHost(t *testing.T) {
	var hosts []string
	pool := NewPool()
	pool.transports[route{}] = transportFunc(func(r *http.Request) (*http.Response, error) {
		hosts = append(hosts, r.Method+" "+r.URL.Host)
		w := httptest.NewRecorder()
		w.Header().Set("Etag", "1")
		w.Header().Set("Content-Length", "0")
		return w.Result(), nil
	})
	c, err := pool.Client(Options{Endpoint: "https://a.dfs.core.invalid/", Container: "c", Credential: Credential{Kind: kindAnonymous}})
	check(t, err)
	check(t, c.Rename(t.Context(), "a", "b", false))
	wantEqual(t, "hosts", hosts, []string{"HEAD a.blob.core.invalid", "PUT a.dfs.core.invalid"})
}
