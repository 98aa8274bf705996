package azure

import (
	"context"
	"errors"
	"net/http"
	"strconv"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blob"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/sas"
)

// sourceSASLife outlasts one try by far, and so any error in the clock.
const sourceSASLife = time.Hour

// sharedKey signs with the SDK, whose signer is reached only through a client's
// pipeline. One call is stopped on its way into such a pipeline and kept. Each of
// our requests goes on from there in its place, and turns back once it is signed.
type sharedKey struct {
	credential *blob.SharedKeyCredential
	entry      *policy.Request
}

type policyFunc func(*policy.Request) (*http.Response, error)

func (f policyFunc) Do(r *policy.Request) (*http.Response, error) { return f(r) }

func newSharedKey(account, key string) (*sharedKey, error) {
	credential, err := blob.NewSharedKeyCredential(account, key)
	if err != nil || key == "" {
		return nil, errors.New("the account key is not base64; copy it again from the account's access keys")
	}
	k := &sharedKey{credential: credential}
	keep := func(r *policy.Request) (*http.Response, error) {
		k.entry = r
		return nil, context.Canceled
	}
	turnBack := func(r *policy.Request) (*http.Response, error) { return &http.Response{Request: r.Raw()}, nil }
	client, err := blob.NewClientWithSharedKeyCredential("https://unsent.invalid", credential, &blob.ClientOptions{ClientOptions: policy.ClientOptions{
		Retry:            policy.RetryOptions{MaxRetries: -1},
		PerCallPolicies:  []policy.Policy{policyFunc(keep)},
		PerRetryPolicies: []policy.Policy{policyFunc(turnBack)},
	}})
	if err != nil {
		return nil, err
	}
	if _, err := client.GetAccountInfo(context.Background(), nil); k.entry == nil {
		return nil, err
	}
	return k, nil
}

func (k *sharedKey) sign(req *http.Request) error {
	if req.ContentLength > 0 { // the signer looks only here
		req.Header["Content-Length"] = []string{strconv.FormatInt(req.ContentLength, 10)}
	}
	call := k.entry.WithContext(context.Background()) // a copy
	raw := call.Raw()
	raw.Method, raw.URL, raw.Header = req.Method, req.URL, req.Header
	signed, err := call.Next() //nolint:bodyclose // nothing was sent
	if err == nil {
		req.Header["Authorization"] = signed.Request.Header["Authorization"]
	}
	return err
}

// readSAS mints a token with which the service can read one blob for us.
func (k *sharedKey) readSAS(container, name string, now time.Time) (string, error) {
	token, err := sas.BlobSignatureValues{
		Version: apiVersion, ContainerName: container, BlobName: name, Permissions: "r", ExpiryTime: now.Add(sourceSASLife).UTC(),
	}.SignWithSharedKey(k.credential)
	return token.Encode(), err
}
