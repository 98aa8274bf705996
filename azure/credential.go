package azure

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"time"
)

// The values of Credential.Kind.
const (
	kindKey              = "key"
	kindSAS              = "sas"
	kindAnonymous        = "anonymous"
	kindManagedIdentity  = "msi"
	kindServicePrincipal = "spn"
	kindWorkloadIdentity = "workload"
	kindAzureCLI         = "azcli"
)

// Credential is all that a client may use to prove who it is: nothing is taken
// from the environment. Kind is key, sas, anonymous, msi, spn, workload or azcli.
type Credential struct {
	Kind         string
	Key          string
	SAS          string
	TenantID     string
	ClientID     string
	ClientSecret string
	ObjectID     string
	ResourceID   string
	TokenFile    string
	Authority    string // empty: the public cloud's
	Audience     string // empty: Azure Storage
	MSIEndpoint  string // empty: the instance metadata service
	MSISecret    string
	CLIPath      string
	CLIConfigDir string

	AuthorityProxy string // empty: the way that storage is reached
}

// String keeps secrets out of anything formatted with %v.
func (c Credential) String() string { return c.Kind }

// authorizer is a checked credential. At most one of key, sas and tokens is set.
type authorizer struct {
	kind     string
	identity string

	key    *sharedKey
	sas    url.Values
	tokens *tokenCache
}

func (p *Pool) authorizer(o Options, endpoint *url.URL, transport http.RoundTripper) (*authorizer, error) {
	type fields Credential // without the String method
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", fields(o.Credential)))
	a := &authorizer{kind: o.Credential.Kind, identity: hex.EncodeToString(sum[:])}
	var err error
	switch a.kind {
	case kindAnonymous:
	case kindKey:
		if a.key, err = newSharedKey(o.Account, o.Credential.Key); err != nil {
			return nil, err
		}
	case kindSAS:
		// A plus in a token is base64's, pasted without its escape.
		token := strings.ReplaceAll(strings.TrimPrefix(o.Credential.SAS, "?"), "+", "%2B")
		if a.sas, err = url.ParseQuery(token); err != nil || a.sas.Get("sig") == "" {
			return nil, errors.New("the SAS token is malformed or has no sig= part; copy the whole token again")
		}
	default:
		fetch, err := p.tokenSource(o, transport)
		if err != nil {
			return nil, err
		}
		if endpoint.Scheme != "https" && !loopback(endpoint.Hostname()) {
			return nil, errors.New("an access token is never sent unencrypted; use an https endpoint")
		}
		a.tokens = &tokenCache{fetch: fetch, issuer: o.Credential.issuer()}
	}
	return a, nil
}

func loopback(host string) bool {
	address, err := netip.ParseAddr(host)
	return host == "localhost" || (err == nil && address.IsLoopback())
}

// authorize must be the last change to req.
func (a *authorizer) authorize(ctx context.Context, req *http.Request) error {
	req.Header["x-ms-date"] = []string{time.Now().UTC().Format(http.TimeFormat)}
	switch {
	case a.key != nil:
		return a.key.sign(req)
	case a.sas != nil:
		req.URL.RawQuery = strings.TrimPrefix(req.URL.RawQuery+"&"+a.sas.Encode(), "&")
	case a.tokens != nil:
		token, err := a.tokens.get(ctx)
		if err != nil {
			return err
		}
		req.Header["Authorization"] = []string{"Bearer " + token}
	}
	return nil
}
