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
)

const maxTokenReply = 1 << 20

// askAuthority sends one request for a token.
func (c Credential) askAuthority(ctx context.Context, transport http.RoundTripper, req *http.Request) (token, error) {
	resp, err := transport.RoundTrip(req.WithContext(ctx))
	if err != nil {
		f := unreachable(req.URL.Host, err)
		f.cause = "cannot get an access token: " + f.cause
		return token{}, f
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode == http.StatusOK {
		return decodeToken(resp.Body)
	}
	var answer struct {
		Error       string `json:"error"`
		Description string `json:"error_description"`
	}
	_ = json.NewDecoder(io.LimitReader(resp.Body, maxTokenReply)).Decode(&answer)
	f := c.tokenFailure(fmt.Sprintf("%s answered %d %s %s", req.URL.Host, resp.StatusCode, answer.Error, answer.Description))
	// The metadata service answers 404 and 410 while it is being updated.
	updating := c.Kind == kindManagedIdentity && (resp.StatusCode == http.StatusNotFound || resp.StatusCode == http.StatusGone)
	if updating || transientStatus(resp.StatusCode) {
		f.kind = ErrUnavailable
	}
	return token{}, f
}

// tokenFailure quotes the first line of another party's words, less any secret.
func (c Credential) tokenFailure(reason string) *failure {
	for _, secret := range []string{c.ClientSecret, c.MSISecret} {
		if secret != "" {
			reason = strings.NewReplacer(secret, "[secret]", url.QueryEscape(secret), "[secret]").Replace(reason)
		}
	}
	reason, _, _ = strings.Cut(strings.TrimSpace(reason), "\n")
	advice := map[string]string{
		kindServicePrincipal: "check the tenant ID, the client ID and the client secret",
		kindWorkloadIdentity: "check the tenant ID, the client ID and the token file",
		kindManagedIdentity:  "check that this machine has that managed identity",
		kindAzureCLI:         "check that `az login` has been run",
	}[c.Kind]
	return &failure{kind: ErrDenied, cause: fmt.Sprintf("cannot get an access token: %.300s; %s", strings.TrimSpace(reason), advice)}
}

// decodeToken reads the answer of an authority or of the CLI,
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
		return token{}, &failure{kind: ErrUnavailable, cause: "cannot get an access token: the answer holds none", misaddressed: true}
	}
	if on, err := strconv.ParseInt(string(bytes.Trim(answer.ExpiresOn, `"`)), 10, 64); err == nil {
		t.expires = time.Unix(on, 0)
	} else if in, err := strconv.ParseInt(string(bytes.Trim(answer.ExpiresIn, `"`)), 10, 32); err == nil {
		t.expires = time.Now().Add(time.Duration(in) * time.Second)
	}
	return t, nil
}
