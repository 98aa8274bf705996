package azure

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/cloud"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"
)

const (
	storageAudience  = "https://storage.azure.com/"
	instanceMetadata = "http://169.254.169.254/metadata/identity/oauth2/token"
	maxTokenReply    = 1 << 20
)

type tokenSource func(context.Context) (token, error)

// tokenSource builds the fetcher for an identity. azidentity's managed identity
// and CLI credentials take their endpoint and their program from this process's
// environment, so those two are written out here.
func (p *Pool) tokenSource(o Options, endpoint *url.URL, transport http.RoundTripper) (tokenSource, error) {
	c := o.Credential
	c.Audience = strings.TrimSuffix(cmp.Or(c.Audience, storageAudience), ".default")
	if o.Untrusted && (c.Kind == kindWorkloadIdentity || c.Kind == kindAzureCLI) {
		return nil, errors.New("a volume may not use the node's token files or its Azure CLI")
	}
	switch c.Kind {
	case kindServicePrincipal, kindWorkloadIdentity:
		c.Authority = cmp.Or(c.Authority, cloudOf(endpoint.Hostname()).ActiveDirectoryAuthorityHost)
		return applicationTokens(c, transport)
	case kindManagedIdentity:
		// The endpoint is on this machine's own link, which no proxy reaches.
		direct, err := p.transport(route{caCerts: o.CACerts, untrusted: o.Untrusted && c.MSIEndpoint != ""})
		if err != nil {
			return nil, err
		}
		return managedTokens(c, direct)
	case kindAzureCLI:
		return cliTokens(c, o.Proxy)
	default:
		return nil, fmt.Errorf("%q is not a kind of credential", c.Kind)
	}
}

func cloudOf(host string) cloud.Configuration {
	switch {
	case strings.HasSuffix(host, ".chinacloudapi.cn"):
		return cloud.AzureChina
	case strings.HasSuffix(host, ".usgovcloudapi.net"):
		return cloud.AzureGovernment
	default:
		return cloud.AzurePublic
	}
}

// authorityLink carries one fetch's requests, and keeps the failure that
// azidentity would flatten into a page of text.
type authorityLink struct {
	transport  http.RoundTripper
	credential Credential
	failure    *failure
}

func (l *authorityLink) Do(req *http.Request) (*http.Response, error) {
	resp, err := l.transport.RoundTrip(req)
	if err != nil {
		l.failure = unreachable(req.URL.Host, err)
		l.failure.cause = "cannot get an access token: " + strings.Replace(l.failure.cause, "storage is unavailable at", "no answer from", 1)
		return nil, l.failure
	}
	if resp.StatusCode == http.StatusOK {
		return resp, nil
	}
	defer func() { _ = resp.Body.Close() }()
	var answer struct {
		Error       string `json:"error"`
		Description string `json:"error_description"`
	}
	_ = json.NewDecoder(io.LimitReader(resp.Body, maxTokenReply)).Decode(&answer)
	l.failure = l.credential.tokenFailure(fmt.Sprintf("%s answered %d %s %s", req.URL.Host, resp.StatusCode, answer.Error, answer.Description))
	// The metadata service answers 404 and 410 while it is being updated.
	updating := l.credential.Kind == kindManagedIdentity && (resp.StatusCode == http.StatusNotFound || resp.StatusCode == http.StatusGone)
	if updating || transientStatus(resp.StatusCode) {
		l.failure.kind = ErrUnavailable
	}
	return nil, l.failure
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

func applicationTokens(c Credential, transport http.RoundTripper) (tokenSource, error) {
	if c.TenantID == "" || c.ClientID == "" {
		return nil, errors.New("this identity needs a tenant ID and a client ID")
	}
	if u, err := url.Parse(c.Authority); err != nil || u.Scheme != "https" || u.Host == "" {
		return nil, errors.New("the authority is not an https URL")
	}
	return func(ctx context.Context) (token, error) {
		link := &authorityLink{transport: transport, credential: c}
		source, err := link.application()
		if err != nil {
			return token{}, c.tokenFailure(err.Error())
		}
		scope := strings.TrimSuffix(c.Audience, "/") + "/.default"
		t, err := source.GetToken(ctx, policy.TokenRequestOptions{Scopes: []string{scope}})
		switch {
		case err == nil:
			return token{t.Token, t.ExpiresOn}, nil
		case link.failure != nil:
			return token{}, link.failure
		default:
			f := link.credential.tokenFailure(err.Error())
			f.kind = ErrUnavailable // a reply that was cut or garbled
			return token{}, f
		}
	}, nil
}

// application is made anew for each fetch, since it would otherwise return its
// cached token, and since kubelet rotates the token file.
func (l *authorityLink) application() (azcore.TokenCredential, error) {
	c := &l.credential
	options := azcore.ClientOptions{
		Cloud:     cloud.Configuration{ActiveDirectoryAuthorityHost: c.Authority},
		Retry:     policy.RetryOptions{MaxRetries: -1},
		Transport: l,
	}
	if c.Kind == kindServicePrincipal {
		return azidentity.NewClientSecretCredential(c.TenantID, c.ClientID, c.ClientSecret,
			&azidentity.ClientSecretCredentialOptions{ClientOptions: options, DisableInstanceDiscovery: true})
	}
	assertion, err := os.ReadFile(c.TokenFile)
	if err != nil {
		return nil, err
	}
	c.ClientSecret = string(bytes.TrimSpace(assertion))
	return azidentity.NewClientAssertionCredential(c.TenantID, c.ClientID,
		func(context.Context) (string, error) { return c.ClientSecret, nil },
		&azidentity.ClientAssertionCredentialOptions{ClientOptions: options, DisableInstanceDiscovery: true})
}

func managedTokens(c Credential, transport http.RoundTripper) (tokenSource, error) {
	u, err := url.Parse(cmp.Or(c.MSIEndpoint, instanceMetadata))
	if err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Host == "" {
		return nil, errors.New("the managed identity endpoint is not an http or https URL")
	}
	header := http.Header{"Metadata": {"true"}}
	ids := map[string]string{"client_id": c.ClientID, "object_id": c.ObjectID, "msi_res_id": c.ResourceID}
	version := "2018-02-01"
	if c.MSISecret != "" { // App Service's dialects, old and new
		header.Set("Secret", c.MSISecret)
		header.Set("X-Identity-Header", c.MSISecret)
		ids = map[string]string{"client_id": c.ClientID, "object_id": c.ObjectID, "mi_res_id": c.ResourceID}
		version = "2019-08-01"
	}
	query := u.Query()
	query.Set("api-version", cmp.Or(query.Get("api-version"), version))
	query.Set("resource", c.Audience)
	if query.Get("api-version") == "2017-09-01" {
		ids["clientid"], ids["client_id"] = c.ClientID, ""
	}
	for name, id := range ids {
		if id != "" {
			query.Set(name, id)
		}
	}
	u.RawQuery = query.Encode()
	return func(ctx context.Context) (token, error) {
		link := &authorityLink{transport: transport, credential: c}
		resp, err := link.Do((&http.Request{Method: http.MethodGet, URL: u, Header: header}).WithContext(ctx))
		if err != nil {
			return token{}, err
		}
		defer func() { _ = resp.Body.Close() }()
		return decodeToken(resp.Body)
	}, nil
}

func cliTokens(c Credential, proxy string) (tokenSource, error) {
	if !filepath.IsAbs(c.CLIPath) {
		return nil, errors.New("the Azure CLI was not found; install az, and put it on PATH")
	}
	args := []string{"account", "get-access-token", "--output", "json", "--resource", c.Audience}
	if c.TenantID != "" {
		args = append(args, "--tenant", c.TenantID)
	}
	env := []string{"PATH=" + filepath.Dir(c.CLIPath) + ":/usr/local/bin:/usr/bin:/bin"}
	if c.CLIConfigDir != "" {
		env = append(env, "AZURE_CONFIG_DIR="+c.CLIConfigDir)
	}
	if proxy != "" {
		env = append(env, "HTTPS_PROXY="+proxy)
	}
	return func(ctx context.Context) (token, error) {
		cmd := exec.CommandContext(ctx, c.CLIPath, args...)
		cmd.Env, cmd.Dir, cmd.WaitDelay = env, "/", time.Second
		out, err := cmd.Output()
		if err == nil {
			return decodeToken(bytes.NewReader(out))
		}
		reason := err.Error()
		if exit, ok := errors.AsType[*exec.ExitError](err); ok && len(exit.Stderr) > 0 {
			reason = string(exit.Stderr)
		}
		f := c.tokenFailure("az: " + reason)
		if ctx.Err() != nil {
			f.kind = ErrUnavailable
		}
		return token{}, f
	}, nil
}

// decodeToken reads the answer of a managed identity endpoint or of the CLI,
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
