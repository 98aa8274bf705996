package azure

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
)

// sourceSASLife outlasts one try by far, and so any error in the clock.
const sourceSASLife = time.Hour

// signature is the Shared Key scheme, which the SDK does not export.
func (a *authorizer) signature(req *http.Request) string {
	length := ""
	if req.ContentLength > 0 {
		length = strconv.FormatInt(req.ContentLength, 10)
	}
	h := req.Header
	// The empty lines are standard headers that we never send.
	lines := append(make([]string, 0, 16+len(h)),
		req.Method, "", "", length, "", h.Get("Content-Type"), "", "", h.Get("If-Match"), h.Get("If-None-Match"), "", "")
	fixed := len(lines)
	for name, values := range h {
		if strings.HasPrefix(name, "x-ms-") {
			lines = append(lines, strings.ToLower(name)+":"+values[0])
		}
	}
	slices.SortFunc(lines[fixed:], compareHeaders)
	lines = append(lines, "/"+a.account+req.URL.EscapedPath())
	query := req.URL.Query()
	for _, name := range slices.Sorted(maps.Keys(query)) {
		lines = append(lines, name+":"+query.Get(name))
	}
	return "SharedKey " + a.account + ":" + a.sign(lines)
}

func (a *authorizer) sign(lines []string) string {
	mac := hmac.New(sha256.New, a.key)
	mac.Write([]byte(strings.Join(lines, "\n")))
	return base64.StdEncoding.EncodeToString(mac.Sum(nil))
}

// compareHeaders orders "name:value" lines as the service does, which is not by
// byte: hyphens do not count, and an underscore comes before a digit.
func compareHeaders(a, b string) int {
	weight := func(c byte) int {
		switch c {
		case ':':
			return 0
		case '_':
			return 1
		}
		return int(c)
	}
	for ; ; a, b = a[1:], b[1:] {
		a, b = strings.TrimLeft(a, "-"), strings.TrimLeft(b, "-")
		if order := cmp.Compare(weight(a[0]), weight(b[0])); order != 0 || a[0] == ':' {
			return order
		}
	}
}

// readSAS mints a token with which the service can read one blob for us.
func (a *authorizer) readSAS(container, name string, now time.Time) url.Values {
	expiry := now.Add(sourceSASLife).UTC().Format(time.RFC3339)
	resource := "/blob/" + a.account + "/" + container + "/" + name
	sig := a.sign([]string{"r", "", expiry, resource, "", "", "", apiVersion, "b", "", "", "", "", "", "", ""})
	return url.Values{"sv": {apiVersion}, "sr": {"b"}, "sp": {"r"}, "se": {expiry}, "sig": {sig}}
}
