package test

import (
	"encoding/base64"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"

	"blobfused/internal/testbed"
)

// The only secret that a tokenBed's authority accepts, in any of its forms.
const identitySecret = "the-identitys-secret"

// tokenBed is a Bed whose Azurite speaks TLS and takes bearer tokens, and an
// authority that issues them.
type tokenBed struct {
	*Bed
	authority string
	caFile    string
	life      atomic.Int64 // of the next tokens, in seconds
	issued    atomic.Int64
}

func newTokenBed(t *testing.T) *tokenBed {
	server, err := testbed.StartAzurite(testbed.AzuriteOptions{OAuth: true})
	check(t, err)
	t.Cleanup(server.Close)
	azurite = server // this test has the process to itself
	b := &tokenBed{Bed: newBed(t), caFile: filepath.Join(tempDir(t), "ca.pem")}
	b.life.Store(3600)
	check(t, os.WriteFile(b.caFile, []byte(server.CACert), 0o644))
	authority := httptest.NewTLSServer(b) // with the same certificate
	t.Cleanup(authority.Close)
	b.authority = authority.URL
	return b
}

func (b *tokenBed) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == "/tenant/v2.0/.well-known/openid-configuration" {
		fmt.Fprintf(w, `{"issuer":"https://%s/tenant/v2.0","authorization_endpoint":"https://%[1]s/tenant/oauth2/v2.0/authorize","token_endpoint":"https://%[1]s/tenant/oauth2/v2.0/token"}`, r.Host)
		return
	}
	if r.FormValue("client_secret")+r.FormValue("client_assertion")+r.Header.Get("Secret") != identitySecret {
		w.WriteHeader(http.StatusUnauthorized)
		fmt.Fprint(w, `{"error": "invalid_client", "error_description": "AADSTS7000215: Invalid client secret provided."}`)
		return
	}
	b.issued.Add(1)
	fmt.Fprintf(w, `{"access_token": %q, "expires_in": %d}`, b.token(), b.life.Load())
}

// token is unsigned, which Azurite does not check.
func (b *tokenBed) token() string {
	now := time.Now().Unix()
	claims := fmt.Sprintf(`{"aud":"https://storage.azure.com","iss":"https://sts.windows.net/t/","iat":%d,"nbf":%[1]d,"exp":%d}`, now-60, now+b.life.Load()+patienceSeconds)
	return "eyJhbGciOiJSUzI1NiJ9." + base64.RawURLEncoding.EncodeToString([]byte(claims)) + ".c2ln"
}

const patienceSeconds = int64(patience / time.Second)

func (b *tokenBed) principal(secret string) []string {
	return []string{
		"AZURE_STORAGE_ACCESS_KEY=", "AZURE_STORAGE_AUTH_TYPE=spn", "AZURE_STORAGE_AAD_ENDPOINT=" + b.authority,
		"AZURE_STORAGE_SPN_TENANT_ID=tenant", "AZURE_STORAGE_SPN_CLIENT_ID=app", "AZURE_STORAGE_SPN_CLIENT_SECRET=" + secret,
	}
}

func (b *tokenBed) mountAs(env []string) *Mount {
	b.t.Helper()
	return b.MountAt(tempDir(b.t), append(env, "AZURE_STORAGE_ACCESS_KEY="), "--ca-cert-file="+b.caFile, "--log-level=log_debug")
}

func TestEveryIdentityMountsAndLeavesNoSecret(t *testing.T) {
	b := newTokenBed(t)
	home := tempDir(t)
	check(t, os.WriteFile(home+"/token", []byte(identitySecret+"\n"), 0o600))
	check(t, os.WriteFile(home+"/login", fmt.Appendf(nil, `{"accessToken": %q}`, b.token()), 0o600))
	check(t, os.WriteFile(home+"/az", []byte("#!/bin/sh\ncat \"$AZURE_CONFIG_DIR/login\"\n"), 0o700))
	want := map[string]string{}
	for name, env := range map[string][]string{
		"principal": b.principal(identitySecret),
		"workload": {
			"AZURE_STORAGE_AUTH_TYPE=workloadidentity", "AZURE_TENANT_ID=tenant", "AZURE_CLIENT_ID=app",
			"AZURE_FEDERATED_TOKEN_FILE=" + home + "/token", "AZURE_AUTHORITY_HOST=" + b.authority + "/",
		},
		"managed": {"AZURE_STORAGE_AUTH_TYPE=msi", "AZURE_STORAGE_IDENTITY_CLIENT_ID=app", "MSI_ENDPOINT=" + b.authority + "/msi", "MSI_SECRET=" + identitySecret},
		"cli":     {"AZURE_STORAGE_AUTH_TYPE=azcli", "PATH=" + home + ":" + os.Getenv("PATH"), "AZURE_CONFIG_DIR=" + home},
	} {
		m := b.mountAs(env)
		m.Write("draft", name)
		m.Rename("draft", name)
		want[name] = name
		b.Store.WantBlobs(want)
		b.Store.Put(name, "from outside")
		m.Remount()
		m.WantFile(name, "from outside")
		want[name] = "from outside"
	}

	seen := b.Supervisor.Log() + b.Supervisor.Must("status", "--json")
	check(t, filepath.WalkDir(b.Supervisor.Dir, func(path string, e fs.DirEntry, _ error) error {
		if e != nil && e.Type().IsRegular() {
			seen += readOrEmpty(path)
		}
		return nil
	}))
	for _, secret := range []string{identitySecret, "eyJhbGciOiJSUzI1NiJ9"} {
		if strings.Contains(seen, secret) {
			t.Errorf("%s is in the log, the status or the state folder", secret)
		}
	}
}

func TestTokenIsRenewedUnderAnOpenFile(t *testing.T) {
	b := newTokenBed(t)
	b.life.Store(2)
	m := b.mountAs(b.principal(identitySecret))
	f, text := m.Create("f"), ""
	eventually(t, patience, "three tokens", func() bool {
		f.Write("x")
		f.Sync()
		text += "x"
		return b.issued.Load() >= 3
	})
	m.Supervisor.KillWorker()
	f.Write("end")
	f.Close()
	b.Store.WantBlob("f", text+"end")
}

func TestBadIdentityFailsTheMountWithItsCause(t *testing.T) {
	b := newTokenBed(t)
	// Nothing that the supervisor itself was started with may stand in.
	b.Supervisor.Env = b.principal(identitySecret)
	b.Supervisor.Start()
	b.Supervisor.Env = nil
	for cause, c := range map[string]struct{ env, flags []string }{
		"AADSTS7000215": {b.principal("wrong"), []string{"--ca-cert-file=" + b.caFile}},
		"not trusted":   {b.principal(identitySecret), nil},
		"no credential": {[]string{"AZURE_STORAGE_ACCESS_KEY="}, []string{"--ca-cert-file=" + b.caFile}},
	} {
		dir := tempDir(t)
		r := b.MountCommand(dir, c.env, c.flags...).Run(t)
		if r.Code == 0 || !strings.Contains(r.Stderr, cause) || isMounted(dir) {
			t.Errorf("want a failure with %q, got %v", cause, r)
		}
		wantAtMost(t, cause, r.Took, 10*time.Second)
	}
	wantEqual(t, "tokens issued", b.issued.Load(), 0)
}

func TestPublicContainerIsReadAnonymously(t *testing.T) {
	b := newBed(t)
	b.Store.Put("dir/f", "text")
	_, err := b.Store.Raw.Client.SetAccessPolicy(t.Context(), &container.SetAccessPolicyOptions{Access: new(container.PublicAccessTypeContainer)})
	check(t, err)
	m := b.MountAt(tempDir(t), []string{"AZURE_STORAGE_ACCESS_KEY=", "AZURE_STORAGE_AUTH_TYPE=anonymous"})
	m.WantList("dir", "f")
	m.WantFile("dir/f", "text")
	wantErr(t, "write", os.WriteFile(m.Path("new"), []byte("x"), 0o644), syscall.EROFS)
	b.Store.WantBlobs(map[string]string{"dir/f": "text"})
}
