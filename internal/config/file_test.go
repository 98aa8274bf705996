package config

import (
	"reflect"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

const cleanCfg = `accountName acct
sasToken ` + testSAS + `
authType SAS
containerName data
logLevel LOG_DEBUG
`

const cleanYAML = `read-only: true
components:
  - libfuse
  - file_cache
  - azstorage
file_cache:
  path: /var/tmp/cache
  timeout-sec: 30
azstorage:
  account-name: acct
  sas: ` + testSAS + `
  mode: sas
  aadendpoint: login.example
  container: data
`

func replacing(pattern, with string) func(string) string {
	return func(text string) string { return regexp.MustCompile(pattern).ReplaceAllString(text, with) }
}

func utf16(order unicode.Endianness) func(string) string {
	return func(text string) string {
		encoded, _ := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(text)
		return encoded
	}
}

func TestFilesAsPeopleSaveThemGiveTheCleanResult(t *testing.T) {
	const setting = `(?m)^( *[\w-]+:?) (\S+)$`
	both := map[string]func(string) string{
		"CRLF":             replacing(`\n`, "\r\n"),
		"CR":               replacing(`\n`, "\r"),
		"BOM":              func(s string) string { return "\ufeff" + s },
		"UTF-16LE":         utf16(unicode.LittleEndian),
		"UTF-16BE":         utf16(unicode.BigEndian),
		"no last newline":  strings.TrimSpace,
		"blank lines":      replacing(`\n`, "\n\n \t\n"),
		"trailing space":   replacing(`\n`, " \t\n"),
		"tab before value": replacing(setting, "$1\t$2"),
		"no-break space":   replacing(setting, "$1\u00a0$2\u00a0"),
		"indented":         replacing(`(?m)^(.)`, "  $1"),
		"tab indents":      replacing(`(?m)^  `, "\t"),
		"one tab indent":   replacing(`  path`, "\tpath"),
		"Latin-1 comment":  func(s string) string { return "# caf\xe9\n" + s },
		"comments after":   replacing(`\n`, "  # a note\n"),
		"double quotes":    replacing(setting, `$1 "$2"`),
		"single quotes":    replacing(setting, `$1 '$2' # a note`),
		"smart quotes":     replacing(setting, `$1 “${2}”`),
		"SAS with ?":       replacing(`sv=`, "?sv="),
		"upper-case names": func(s string) string {
			return regexp.MustCompile(`(?m)^ *[\w-]+`).ReplaceAllStringFunc(s, strings.ToUpper)
		},
		"upper-case value": replacing(`acct`, "ACCT"),
		"twice":            func(s string) string { return s + "\n" + s },
	}
	cfgOnly := map[string]func(string) string{
		"name=value":     replacing(setting, "$1=$2"),
		"name = value":   replacing(setting, "$1 = $2"),
		"name: value":    replacing(setting, "$1: $2"),
		"other comments": func(s string) string { return "[storage]\n; one\n// two\n" + s },
		"empty values":   func(s string) string { return s + "accountKey\nhttpProxy # none\n" },
		"placeholders":   func(s string) string { return s + "accountKey <key here>\ncaCertFile <a file>\n" },
	}
	for clean, sets := range map[string][]map[string]func(string) string{cleanCfg: {both, cfgOnly}, cleanYAML: {both}} {
		want := mustParse(t, input(nil, fileFlag(t, clean)))
		if want.Container != "data" || want.Credential.SAS != testSAS {
			t.Fatalf("the clean file gave %+v", want)
		}
		for _, set := range sets {
			for name, vary := range set {
				r, err := Parse(input(nil, fileFlag(t, vary(clean))))
				if r.Mount.Source = nil; err != nil || !reflect.DeepEqual(r.Mount, want) {
					t.Errorf("%.9s, %s: got %+v, %v", clean, name, r.Mount, err)
				}
			}
		}
	}
}

func TestValuesKeepTheirText(t *testing.T) {
	for _, value := range []string{"Bob’s “files”", "a#b", "007", "1.10", "no", "a\u00a0b", "日本語"} {
		if got := mustParse(t, input(keyEnv, fileFlag(t, "azstorage:\n  subdirectory: "+value))).Subdirectory; got != value {
			t.Errorf("got %q, want %q", got, value)
		}
	}
}

func TestBadFilesGiveTheLineAndTheCause(t *testing.T) {
	for text, want := range map[string]string{
		"accountName a\n\nacountKey x":                   "line 3: unknown setting; did you mean accountKey?",
		"accountName a\naccountKey abcd\nefgh1A==":       "line 3: want a name and a value",
		"accountName a\nauthType password":               "line 2: authType: want key, sas",
		"accountName a\ncontainerName caf\xe9":           "line 2: containerName: the value holds",
		"azstorage:\n  subdirectry: a":                   "line 2: unknown setting; did you mean azstorage.subdirectory?",
		"azstorage:\n  type: block\nsubdirectory: a":     "line 3: unknown setting; did you mean azstorage.subdirectory?",
		"azstorage:\n  read-only: true":                  "line 2: unknown setting; did you mean read-only?",
		"azstorage:\n  subdirectory: <folder>":           "line 2: azstorage.subdirectory still holds a <placeholder>",
		"azstorage:\n  container: a\n   mode: key":       "line 3: mapping values are not allowed",
		"azstorage:\n  container: one\n  container: two": "line 3: repeats the setting of line 2",
		"azstorage:\n  container: [one, two]":            "line 2: azstorage.container: want a plain value",
		"\nfile_cache:\n  timeout-sec: 1,200":            "line 3: file_cache.timeout-sec: want seconds",
		"components: [libfuse, loopbackfs]":              "line 1: components: loopbackfs and custom components are refused",
		"just words":                                     "line 1: want",
		"a: &a {b: *a}":                                  "levels",
		"a\x00b":                                         "not a text file",
		strings.Repeat("# padding\n", maxFileSize/9):     "larger than the limit of 1 MiB",
		strings.Repeat("accountName a\n", maxSettings+1): "more than",
	} {
		wantError(t, input(keyEnv, fileFlag(t, text)), want)
	}
}

func TestUnknownSettingIsSkippedWithAWarning(t *testing.T) {
	r, err := Parse(input(keyEnv, fileFlag(t, "read-only: true\nsite:\n  owner: radar team")))
	if err != nil || !r.Mount.ReadOnly || len(r.Warnings) != 1 || !strings.Contains(r.Warnings[0], "line 3") {
		t.Errorf("got %q, %v", r.Warnings, err)
	}
}

func TestPipeWithoutAWriterDoesNotHangAndIsNotWatched(t *testing.T) {
	path := t.TempDir() + "/pipe"
	if err := syscall.Mkfifo(path, 0o600); err != nil {
		t.Fatal(err)
	}
	if r, err := Parse(input(keyEnv, "--config-file="+path)); err != nil || r.Mount.ConfigFile() != "" {
		t.Errorf("got %q, %v", r.Mount.ConfigFile(), err)
	}
}

func TestTemplateMountsOnceItsAccountIsFilledIn(t *testing.T) {
	const template = `foreground: true|false <stay or go>
logging:
  level: log_off|log_debug <how much> <and more>
azstorage:
  type: block|adls <which kind>
  mode: key|sas <how to sign in>
  https-proxy: ip-address:port <a proxy>
  cpk-enabled: true|false <own keys>
  account-name: acct
  account-key: ` + testKey + `
mountall:
  container-denylist:
    - <some containers>
    - private
`
	r, err := Parse(input(nil, fileFlag(t, template)))
	if r.Mount.Source = nil; err != nil || !reflect.DeepEqual(r.Mount, mustParse(t, input(keyEnv))) || len(r.Warnings) != 6 {
		t.Errorf("got %+v, %q, %v", r.Mount, r.Warnings, err)
	}
	if r.Selects("private") || !r.Selects("containers") {
		t.Errorf("the denylist is %q", r.deny)
	}
	// Whoever has chosen a value means it, so it is never skipped.
	wantError(t, input(keyEnv, fileFlag(t, "read-only: true <refuse writes>")), "line 1", "want true or false")
}

func TestEmptyFileIsNamedAsTheCause(t *testing.T) {
	r, err := Parse(input(nil, fileFlag(t, "# to do\n")))
	if err == nil || len(r.Warnings) != 1 || !strings.Contains(r.Warnings[0], "holds no setting") {
		t.Errorf("got %q, %v", r.Warnings, err)
	}
}
