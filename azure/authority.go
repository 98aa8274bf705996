package azure

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
)

const maxTokenReply = 1 << 20

var errNoToken = &failure{kind: ErrUnavailable, cause: "cannot get an access token: the answer holds none", misaddressed: true}

// acquire gets one token from an azidentity credential, with no retry.
func (c Credential) acquire(ctx context.Context, transport http.RoundTripper, want policy.TokenRequestOptions,
	build func(policy.ClientOptions) (azcore.TokenCredential, error),
) (token, error) {
	link := &authorityLink{credential: c, transport: transport}
	credential, err := build(policy.ClientOptions{Transport: link, Retry: policy.RetryOptions{MaxRetries: -1}})
	if err != nil {
		return token{}, c.tokenFailure(err.Error())
	}
	got, err := credential.GetToken(ctx, want)
	switch {
	case err == nil && got.Token != "" && headerText(got.Token):
		return token{got.Token, got.ExpiresOn}, nil
	case link.err != nil:
		return token{}, link.err
	case err == nil:
		return token{}, errNoToken
	}
	f := c.tokenFailure(err.Error()) // an answer that makes no sense, as from a captive portal
	f.kind, f.misaddressed = ErrUnavailable, true
	return token{}, f
}

// authorityLink is azidentity's transport for one fetch. It keeps the last
// failure, which azidentity would flatten to text.
type authorityLink struct {
	credential Credential
	transport  http.RoundTripper
	err        error
}

func (l *authorityLink) Do(req *http.Request) (*http.Response, error) {
	var body []byte
	if body, l.err = l.credential.askAuthority(l.transport, req); l.err != nil {
		return nil, l.err
	}
	return &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: io.NopCloser(bytes.NewReader(body)), Request: req}, nil
}

// askAuthority sends one request, and returns the body of a success.
func (c Credential) askAuthority(transport http.RoundTripper, req *http.Request) (body []byte, err error) {
	resp, err := transport.RoundTrip(req)
	if err == nil {
		defer func() { _ = resp.Body.Close() }()
		body, err = io.ReadAll(io.LimitReader(resp.Body, maxTokenReply))
	}
	if err != nil {
		f := unreachable(req.URL.Host, err)
		f.cause = "cannot get an access token: " + f.cause
		return nil, f
	}
	if resp.StatusCode == http.StatusOK {
		return body, nil
	}
	var answer struct {
		Error       string `json:"error"`
		Description string `json:"error_description"`
	}
	_ = json.Unmarshal(body, &answer)
	reason := fmt.Sprintf("%s answered %d %s %s", req.URL.Host, resp.StatusCode, answer.Error, answer.Description)
	if transientStatus(resp.StatusCode) {
		return nil, &failure{kind: ErrUnavailable, cause: c.noToken(reason) + "; try again later"}
	}
	f := c.tokenFailure(reason)
	// The metadata service answers 404 and 410 while it is being updated.
	if c.Kind == kindManagedIdentity && (resp.StatusCode == http.StatusNotFound || resp.StatusCode == http.StatusGone) {
		f.kind = ErrUnavailable
	}
	return nil, f
}

// noToken quotes the first line of another party's words, less any secret.
func (c Credential) noToken(reason string) string {
	for _, secret := range []string{c.ClientSecret, c.MSISecret} {
		if secret != "" {
			reason = strings.NewReplacer(secret, "[secret]", url.QueryEscape(secret), "[secret]").Replace(reason)
		}
	}
	reason, _, _ = strings.Cut(strings.TrimSpace(reason), "\n")
	return fmt.Sprintf("cannot get an access token: %.300s", strings.TrimSpace(reason))
}

// tokenFailure is a refusal, with what to check.
func (c Credential) tokenFailure(reason string) *failure {
	advice := map[string]string{
		kindServicePrincipal: "check the tenant ID, the client ID and the client secret",
		kindWorkloadIdentity: "check the tenant ID, the client ID and the token file",
		kindManagedIdentity:  "check that this machine has that managed identity",
		kindAzureCLI:         "check that `az login` has been run",
	}[c.Kind]
	return &failure{kind: ErrDenied, cause: c.noToken(reason) + "; " + advice}
}

// decodeToken reads the answer of a mount's own endpoint or of the CLI,
// whose times are numbers, numbers in quotes, or dates in no fixed form.
func decodeToken(r io.Reader) (token, error) {
	var answer struct {
		Token     string          `json:"access_token"`
		CLIToken  string          `json:"accessToken"`
		ExpiresIn json.RawMessage `json:"expires_in"`
		ExpiresOn json.RawMessage `json:"expires_on"`
	}
	err := json.NewDecoder(io.LimitReader(r, maxTokenReply)).Decode(&answer)
	t := token{value: cmp.Or(answer.Token, answer.CLIToken), expires: time.Now().Add(tokenMargin)}
	if err != nil || t.value == "" || !headerText(t.value) {
		return token{}, errNoToken
	}
	if on, err := strconv.ParseInt(string(bytes.Trim(answer.ExpiresOn, `"`)), 10, 64); err == nil {
		t.expires = time.Unix(on, 0)
	} else if in, err := strconv.ParseInt(string(bytes.Trim(answer.ExpiresIn, `"`)), 10, 32); err == nil {
		t.expires = time.Now().Add(time.Duration(in) * time.Second)
	}
	return t, nil
}
