package config

import (
	"strings"
	"testing"
)

// wantServable fails if the parser passed a mount that the supervisor would refuse.
func wantServable(t *testing.T, m Mount) {
	m.Path, m.CacheRoot = "/mnt/data", ""
	if m.Container == "" {
		m.Container = "data"
	}
	if err := m.Validate(); err != nil || m.AttrTimeout > m.Timeout || m.EntryTimeout > m.Timeout {
		t.Fatalf("accepted %+v: %v", m, err)
	}
}

func FuzzConfigFile(f *testing.F) {
	for _, seed := range []string{cleanCfg, cleanYAML, "a: &a [*a]", "\xff\xfea\x00", "accountName#", "accountKey=# x"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		text, err := decodeText(data)
		if err != nil {
			return
		}
		_ = new(Supervisor).parse(text) // must not panic
		file, err := parseConfigFile("file", text)
		if err != nil {
			return
		}
		in := input(nil)
		s := newSettings(&in)
		if s.apply(file.assignments) == nil && s.finish() == nil {
			wantServable(t, s.Mount)
		}
	})
}

func FuzzVolumeFlags(f *testing.F) {
	for _, seed := range []string{`-o ro,uid=1,"a,b"\`, "--exclusive --exclusive-wait 1h", "-o suid", "-do --config-file=/etc/passwd"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, line string) {
		in := input(keyEnv, strings.Fields(line)...)
		in.Volume = true
		r, err := Parse(in)
		if err != nil {
			return
		}
		m := r.Mount
		wantServable(t, m)
		flags := strings.Join(m.KernelFlags, " ")
		if m.Source != nil || m.Proxy != "" || m.CACerts != "" || strings.Contains(flags, "suid") || strings.Contains(flags, "dev") {
			t.Fatalf("a volume got %+v", m)
		}
	})
}

func FuzzAccountVariables(f *testing.F) {
	f.Add("AccountName=a;AccountKey="+testKey, "", "")
	f.Add("", "http://[::1]:80/acct", "?"+testSAS)
	f.Add("", "a.dfs.core.windows.net.", testSAS)
	f.Fuzz(func(t *testing.T, connection, endpoint, sas string) {
		e := env{"AZURE_STORAGE_CONNECTION_STRING": connection, "AZURE_STORAGE_BLOB_ENDPOINT": endpoint, "AZURE_STORAGE_SAS_TOKEN": sas}
		if r, err := Parse(input(e)); err == nil {
			wantServable(t, r.Mount)
		}
	})
}
