package azure

import (
	"bytes"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/streaming"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blockblob"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/sas"
	"pgregory.net/rapid"

	"blobfused/internal/testbed"
)

type transportFunc func(*http.Request) (*http.Response, error)

func (f transportFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func devKey(t reporter) *sharedKey {
	key, err := newSharedKey(testbed.DevAccount.Name, testbed.DevAccount.Key)
	check(t, err)
	return key
}

// The signer must see in our request all that a typed client's own request would.
func TestSignatureIsTheSDKs(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var sent *http.Request
		store, err := testbed.OpenStore("https://account.invalid", testbed.DevAccount, "c", transportFunc(func(r *http.Request) (*http.Response, error) {
			sent = r
			w := httptest.NewRecorder()
			w.WriteHeader(http.StatusCreated)
			return w.Result(), nil
		}))
		check(t, err)
		meta := map[string]*string{}
		for _, key := range rapid.SliceOfDistinct(rapid.StringMatching(`[aZ_][a09_Z]{0,3}`), strings.ToLower).Draw(t, "keys") {
			meta[key] = new("a: value")
		}
		blob := store.Client.NewBlockBlobClient(rapid.StringN(1, 10, -1).Draw(t, "name"))
		if rapid.Bool().Draw(t, "stage") {
			_, err = blob.StageBlock(t.Context(), "a+/=", streaming.NopCloser(bytes.NewReader([]byte("text"))), nil)
		} else {
			_, err = blob.CommitBlockList(t.Context(), nil, &blockblob.CommitBlockListOptions{Metadata: meta})
		}
		check(t, err)
		for name, values := range sent.Header.Clone() {
			if strings.HasPrefix(name, "X-Ms-") {
				delete(sent.Header, name)
				sent.Header[strings.ToLower(name)] = values
			}
		}
		want := sent.Header.Get("Authorization")
		sent.Header.Del("Authorization")
		sent.Header.Del("Content-Length")
		check(t, devKey(t).sign(sent))
		wantEqual(t, "the signature", sent.Header.Get("Authorization"), want)
	})
}

func TestSourceSASIsTheSDKs(t *testing.T) {
	key, err := container.NewSharedKeyCredential(testbed.DevAccount.Name, testbed.DevAccount.Key)
	check(t, err)
	now := time.Now()
	want, err := sas.BlobSignatureValues{
		Version: apiVersion, ContainerName: "c", BlobName: "a b/é%", Permissions: "r", ExpiryTime: now.Add(sourceSASLife).UTC(),
	}.SignWithSharedKey(key)
	check(t, err)
	got, err := devKey(t).readSAS("c", "a b/é%", now)
	check(t, err)
	wantEqual(t, "the token", got, want.Encode())
}

func TestAnonymousReadsAPublicContainer(t *testing.T) {
	b := newBed(t)
	f := b.seed("f", "text")
	_, err := b.store.Client.SetAccessPolicy(b.ctx, &container.SetAccessPolicyOptions{Access: new(container.PublicAccessTypeContainer)})
	check(t, err)
	c := b.with(Credential{Kind: kindAnonymous})
	check(t, c.Check(b.ctx, ""))
	text, err := readAll(b.ctx, c, f)
	check(t, err)
	wantEqual(t, "the bytes", text, "text")
	wantErr(t, c.Delete(b.ctx, "f", Condition{ETag: f.ETag}), ErrDenied)
}

func TestAdoptedCredentialServesACallUnderWay(t *testing.T) {
	b := newBed(t)
	c, better := b.with(b.sas("rl")), b.with(b.sas("racwdl"))
	if c.Identity() == better.Identity() || b.Identity() != b.with(b.options.Credential).Identity() {
		t.Error("the identity does not follow the credential")
	}
	b.once(testbed.Put, func(w http.ResponseWriter, r *testbed.Request, next http.Handler) {
		c.Adopt(better)
		testbed.Throttle(0)(w, r, next)
	})
	_, err := c.Put(b.ctx, "f", nil, 0, Props{}, Condition{})
	check(t, err)
	wantEqual(t, "the identity", c.Identity(), better.Identity())
	wantEqual(t, "the options in a log", strings.Contains(fmt.Sprintf("%v %+v", b.options, b.options), testbed.DevAccount.Key), false)
}
