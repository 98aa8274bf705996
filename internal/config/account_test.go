package config

import (
	"os"
	"strings"
	"testing"
)

func TestEndpoints(t *testing.T) {
	const public = "https://acct.blob.core.windows.net"
	for given, want := range map[string]string{
		"acct.blob.core.windows.net":              public,
		"HTTPS://Acct.Blob.Core.Windows.Net:443/": public,
		"blob.core.windows.net":                   public,
		"https://acct.dfs.core.windows.net":       public,
		"acct.blob.core.chinacloudapi.cn":         "https://acct.blob.core.chinacloudapi.cn",
		"acct.z7.blob.storage.azure.net":          "https://acct.z7.blob.storage.azure.net",
		"http://127.0.0.1:10000/acct/":            "http://127.0.0.1:10000/acct",
		"http://localhost:10000":                  "http://localhost:10000/acct",
		"[::1]:10000":                             "https://[::1]:10000/acct",
		"http://azurite_1:10000/acct":             "http://azurite_1:10000/acct",
		"files.example.com":                       "https://files.example.com",
	} {
		m := mustParse(t, input(with(keyEnv, "AZURE_STORAGE_BLOB_ENDPOINT", given)))
		if m.Endpoint != want || (m.Hierarchical != nil) != (given == "https://acct.dfs.core.windows.net") {
			t.Errorf("%s: got %s, hierarchical %v", given, m.Endpoint, m.Hierarchical)
		}
	}
	for given, want := range map[string]string{
		public + "/data":    "has a path",
		public + "/?sig=x":  "URL alone",
		"https://u:p@host":  "URL alone",
		"ftp://host":        "http or https",
		"http://host:99999": "port",
		"http://":           "want a host",
		"two words.example": "want a host",
	} {
		wantError(t, input(with(keyEnv, "AZURE_STORAGE_BLOB_ENDPOINT", given)), want)
	}
}

func TestSchemeBeatsUseHTTPS(t *testing.T) {
	for _, c := range [][3]string{
		{"http://host", "--use-https=true", "http://host"},
		{"https://host", "--use-https=false", "https://host"},
		{"host", "--use-https=false", "http://host"},
	} {
		if m := mustParse(t, input(with(keyEnv, "AZURE_STORAGE_BLOB_ENDPOINT", c[0]), c[1])); m.Endpoint != c[2] {
			t.Errorf("%q: got %s", c, m.Endpoint)
		}
	}
}

func TestCredentials(t *testing.T) {
	bin := t.TempDir()
	if err := os.WriteFile(bin+"/az", nil, 0o755); err != nil {
		t.Fatal(err)
	}
	const a = "AZURE_STORAGE_"
	account := env{a + "ACCOUNT": "acct"}
	application := with(account, a+"SPN_TENANT_ID", "tenant", a+"SPN_CLIENT_ID", "app")
	sas := Credential{Kind: AuthSAS, SAS: testSAS}
	for _, c := range []struct {
		env  env
		want Credential
	}{
		{with(keyEnv, a+"SAS_TOKEN", testSAS, "MSI_ENDPOINT", "localhost:1"), Credential{Kind: AuthKey, Key: testKey}},
		{with(keyEnv, a+"SAS_TOKEN", `"?`+testSAS+"\"\r\n", a+"AUTH_TYPE", "SAS"), sas},
		{with(account, a+"SAS_TOKEN", "https://acct.blob.core.windows.net/data?"+testSAS), sas},
		{with(account, a+"SAS_TOKEN", "sv=1&amp;sig=a+b"), Credential{Kind: AuthSAS, SAS: "sv=1&sig=a%2Bb"}},
		{with(keyEnv, a+"AUTH_TYPE", "anonymous"), Credential{Kind: AuthAnonymous}},
		{with(keyEnv, a+"IDENTITY_OBJECT_ID", "id"), Credential{Kind: AuthManagedIdentity, ObjectID: "id"}},
		{
			with(application, a+"AUTH_TYPE", "MSI", a+"IDENTITY_CLIENT_ID", "id", "MSI_ENDPOINT", "localhost:1/t", "MSI_SECRET", "s"),
			Credential{Kind: AuthManagedIdentity, ClientID: "id", MSIEndpoint: "http://localhost:1/t", MSISecret: "s"},
		},
		{
			with(application, a+"SPN_CLIENT_SECRET", testSecret, a+"BLOB_ENDPOINT", "acct.blob.core.usgovcloudapi.net"),
			Credential{Kind: AuthServicePrincipal, TenantID: "tenant", ClientID: "app", ClientSecret: testSecret, Authority: "https://login.microsoftonline.us"},
		},
		{
			with(application, "AZURE_OAUTH_TOKEN_FILE", "token", a+"AAD_ENDPOINT", "login.example/"),
			Credential{Kind: AuthWorkloadIdentity, TenantID: "tenant", ClientID: "app", TokenFile: "/cwd/token", Authority: "https://login.example"},
		},
		{
			with(account, a+"AUTH_TYPE", "WorkloadIdentity", "AZURE_TENANT_ID", "t", "AZURE_CLIENT_ID", "c", "AZURE_FEDERATED_TOKEN_FILE", "/f"),
			Credential{Kind: AuthWorkloadIdentity, TenantID: "t", ClientID: "c", TokenFile: "/f"},
		},
		{
			with(account, a+"AUTH_TYPE", "azcli", "PATH", ".:"+bin, "HOME", "/home/u"),
			Credential{Kind: AuthAzureCLI, CLIPath: bin + "/az", CLIConfigDir: "/home/u/.azure"},
		},
	} {
		if got := mustParse(t, input(c.env)).Credential; got != c.want {
			t.Errorf("got %#v\nwant %#v", got, c.want)
		}
	}

	for want, e := range map[string]env{
		"no storage account":  nil,
		"no credential":       with(account, "MSI_ENDPOINT", "localhost:1", "AZURE_CLIENT_ID", "c"),
		"needs a SAS token":   with(keyEnv, a+"AUTH_TYPE", "sas"),
		"a client secret":     application,
		"a token file":        with(application, a+"AUTH_TYPE", "workloadidentity"),
		"az on PATH":          with(account, a+"AUTH_TYPE", "azcli"),
		"not an account key":  with(account, a+"ACCESS_KEY", testSAS),
		"put it in quotes":    with(account, a+"SAS_TOKEN", "sv=2024-11-04"),
		"a control character": with(account, a+"ACCESS_KEY", testKey[:8]+"\n"+testKey[8:]),
	} {
		wantError(t, input(e), want)
	}
}

func TestConnectionStrings(t *testing.T) {
	const variable = "AZURE_STORAGE_CONNECTION_STRING"
	key := Credential{Kind: AuthKey, Key: testKey}
	for _, c := range []struct {
		env               env
		account, endpoint string
		credential        Credential
	}{
		{
			env{variable: "DefaultEndpointsProtocol=https;AccountName=cn;AccountKey=" + testKey + ";EndpointSuffix=core.chinacloudapi.cn;"},
			"cn", "https://cn.blob.core.chinacloudapi.cn", key,
		},
		{
			env{variable: "BlobEndpoint=https://one.blob.core.windows.net/; QueueEndpoint=https://q/; SharedAccessSignature=" + testSAS},
			"one", "https://one.blob.core.windows.net", Credential{Kind: AuthSAS, SAS: testSAS},
		},
		{env{variable: "UseDevelopmentStorage=true"}, emulator.account, emulator.endpoint, Credential{Kind: AuthKey, Key: emulator.key}},
		{with(keyEnv, variable, "UseDevelopmentStorage=true"), "acct", "https://acct.blob.core.windows.net", key},
		{with(keyEnv, variable, "accountname=acct;accountkey="+otherKey), "acct", "https://acct.blob.core.windows.net", key},
	} {
		if m := mustParse(t, input(c.env)); m.Account != c.account || m.Endpoint != c.endpoint || m.Credential != c.credential {
			t.Errorf("%s: got %+v", c.endpoint, m)
		}
	}
	wantError(t, input(env{variable: "DefaultEndpointsProtocol=https"}), "put it in quotes")
	wantError(t, input(env{variable: "AccountName=a;AccountKey=!"}), "AccountKey: not an account key")
}

func TestProxyVariables(t *testing.T) {
	e := with(keyEnv, "HTTPS_PROXY", "proxy:3128")
	for want, in := range map[string]Input{
		"http://proxy:3128": input(e),
		"":                  input(with(e, "no_proxy", ".windows.net")),
		"http://own:1":      input(with(e, "no_proxy", "*"), "--https-proxy=http://own:1/"),
	} {
		if got := mustParse(t, in).Proxy; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestConnectionStringsSecretIsNotSentToAnotherAccountsEndpoint(t *testing.T) {
	wantError(t, input(env{
		"AZURE_STORAGE_BLOB_ENDPOINT":     "other.blob.core.windows.net",
		"AZURE_STORAGE_CONNECTION_STRING": "AccountName=mine;SharedAccessSignature=" + testSAS,
	}), "no credential")
}

func TestUnusableConnectionStringFailsOnlyAMountThatNeedsIt(t *testing.T) {
	for _, text := range []string{"DefaultEndpointsProtocol=https", "@Microsoft.KeyVault(SecretUri=x)", "AccountName=a\nAccountKey=b", "words"} {
		r, err := Parse(input(with(keyEnv, envConnection, text)))
		if err != nil || r.Mount.Credential.Key != testKey || len(r.Warnings) != 1 || !strings.Contains(r.Warnings[0], envConnection) {
			t.Errorf("%q: got %q, %v", text, r.Warnings, err)
		}
		account := env{"AZURE_STORAGE_ACCOUNT": "acct", envConnection: text}
		mustParse(t, input(with(account, "AZURE_STORAGE_AUTH_TYPE", "anonymous")))
		wantError(t, input(account), envConnection)
		wantError(t, input(with(account, "AZURE_STORAGE_AUTH_TYPE", "key")), envConnection)
		wantError(t, input(env{"AZURE_STORAGE_ACCESS_KEY": testKey, envConnection: text}), envConnection)
	}
	wantError(t, input(nil, fileFlag(t, "connectionString words")), "line 1")
}

func TestAuthorityKeepsTheProxyThatStorageBypasses(t *testing.T) {
	const a = "AZURE_STORAGE_"
	principal := env{a + "ACCOUNT": "acct", a + "SPN_TENANT_ID": "t", a + "SPN_CLIENT_ID": "c", a + "SPN_CLIENT_SECRET": testSecret, "https_proxy": "proxy:3128"}
	for noProxy, want := range map[string][2]string{
		"":                                 {"http://proxy:3128", ""},
		".windows.net":                     {"", "http://proxy:3128"},
		".windows.net,microsoftonline.com": {"", ""},
	} {
		if m := mustParse(t, input(with(principal, "no_proxy", noProxy))); [2]string{m.Proxy, m.Credential.AuthorityProxy} != want {
			t.Errorf("%q: got %q and %q", noProxy, m.Proxy, m.Credential.AuthorityProxy)
		}
	}
}

func TestAnonymousMountIsReadOnly(t *testing.T) {
	if !mustParse(t, input(with(keyEnv, "AZURE_STORAGE_AUTH_TYPE", "anonymous"), "-o", "rw")).ReadOnly {
		t.Error("it takes writes that can never be stored")
	}
}
