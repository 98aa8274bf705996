package test

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"blobfused/internal/testbed"
)

// ownMountsOnly keeps doctor away from other tests' mounts, by dropping this
// namespace's copies of them.
var ownMountsOnly = []string{"unshare", "--mount", "--propagation=private", "bash", "-c", `
findmnt -rn -t fuse.blobfused -o TARGET | grep -v "^$TMPDIR/" | while read -r target; do
	umount --lazy --no-canonicalize "$(printf %b "$target")"
done
exec "$@"`, "bash"}

func wantFindings(t *testing.T, b *Bed, env, flags []string, patterns ...string) {
	t.Helper()
	c := b.Supervisor.Command(append([]string{"doctor", "--container-name=" + b.Store.Raw.Container}, flags...)...)
	c.Env = append(append(c.Env, b.Env()...), env...)
	c.Args = slices.Concat(ownMountsOnly, c.Args)
	r := c.Run(t)
	fails := slices.ContainsFunc(patterns, func(pattern string) bool { return strings.HasPrefix(pattern, "FAIL") })
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)^"+pattern).MatchString(r.Stdout) || fails != (r.Code == 1) {
			t.Errorf("want %q, got %v", pattern, r)
		}
	}
	wantNoSecret(t, "doctor's output", r.Stdout+r.Stderr, b.Store.Raw.Account.Key, testbed.SecondAccount.Key)
}

func TestDoctorFindsEachFault(t *testing.T) {
	needRoot(t)
	b := newBed(t)
	wantFindings(t, b, nil, nil, "ok +fuse", "ok +supervisor +none runs", "(ok|warn) +cache", "ok +network", "ok +clock", "ok +credential")
	wantFindings(t, b, []string{"AZURE_STORAGE_ACCESS_KEY=" + testbed.SecondAccount.Key}, nil, "ok +network", "FAIL +credential .*key")
	wantFindings(t, b, []string{"AZURE_STORAGE_ACCESS_KEY="}, nil, "FAIL +settings +no credential")
	noLogin := tempDir(t)
	check(t, os.WriteFile(noLogin+"/az", []byte("#!/bin/sh\nexit 1\n"), 0o700))
	wantFindings(t, b, []string{"AZURE_STORAGE_AUTH_TYPE=azcli", "PATH=" + noLogin + ":" + os.Getenv("PATH")}, nil,
		"ok +network", "ok +clock", "FAIL +credential .*az login")
	wantFindings(t, b, nil, []string{"--tmp-path=/dev/null/cache"}, "FAIL +cache .*--tmp-path")

	b.Proxy.SkewClock(-time.Hour)
	wantFindings(t, b, nil, nil, "FAIL +clock .*NTP")
	b.Proxy.SkewClock(time.Hour)

	m := b.Mount()
	wantFindings(t, b, nil, nil, "ok +supervisor .*mounts: 1")
	b.Supervisor.Kill()
	b.Proxy.Close()
	wantFindings(t, b, nil, nil, `FAIL +mounts +"`+regexp.QuoteMeta(m.Dir)+`" is dead`, "FAIL +network")
	m.Unmount()
}
