package azure

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

const (
	publicAuthority  = "https://login.microsoftonline.com"
	storageAudience  = "https://storage.azure.com/"
	instanceMetadata = "http://169.254.169.254/metadata/identity/oauth2/token"
)

type tokenSource func(context.Context) (token, error)

// tokenSource builds the fetcher for an identity. It does not use azidentity,
// which takes endpoints, regions and programs from this process's environment.
func (p *Pool) tokenSource(o Options, transport http.RoundTripper) (tokenSource, error) {
	c := o.Credential
	c.Audience = strings.TrimSuffix(cmp.Or(c.Audience, storageAudience), ".default")
	if o.Untrusted && (c.Kind == kindWorkloadIdentity || c.Kind == kindAzureCLI) {
		return nil, errors.New("a volume may not use the node's token files or its Azure CLI")
	}
	switch c.Kind {
	case kindServicePrincipal, kindWorkloadIdentity:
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

// applicationTokens is OAuth's client credentials grant.
func applicationTokens(c Credential, transport http.RoundTripper) (tokenSource, error) {
	if c.TenantID == "" || c.ClientID == "" {
		return nil, errors.New("this identity needs a tenant ID and a client ID")
	}
	u, err := url.Parse(cmp.Or(c.Authority, publicAuthority))
	if err != nil || u.Scheme != "https" || u.Host == "" {
		return nil, errors.New("the authority is not an https URL")
	}
	u.Path = strings.TrimRight(u.Path, "/") + "/" + c.TenantID + "/oauth2/v2.0/token"
	return func(ctx context.Context) (token, error) {
		c := c
		form := url.Values{
			"grant_type": {"client_credentials"},
			"client_id":  {c.ClientID},
			"scope":      {strings.TrimSuffix(c.Audience, "/") + "/.default"},
		}
		if c.Kind == kindServicePrincipal {
			form.Set("client_secret", c.ClientSecret)
		} else {
			assertion, err := os.ReadFile(c.TokenFile) // each time, as kubelet rotates it
			if err != nil {
				return token{}, c.tokenFailure(err.Error())
			}
			c.ClientSecret = string(bytes.TrimSpace(assertion)) // keeps it out of errors
			form.Set("client_assertion", c.ClientSecret)
			form.Set("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer")
		}
		body := form.Encode()
		return c.askAuthority(ctx, transport, &http.Request{
			Method: http.MethodPost, URL: u, Header: http.Header{"Content-Type": {"application/x-www-form-urlencoded"}},
			Body: io.NopCloser(strings.NewReader(body)), ContentLength: int64(len(body)),
		})
	}, nil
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
		return c.askAuthority(ctx, transport, &http.Request{Method: http.MethodGet, URL: u, Header: header})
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
