// Package testbed is a Blob service on loopback, for tests and benchmarks.
//
// [StartAzurite] runs stock Azurite. A [Store] reaches one of its containers
// directly through the SDK, to set blobs up and to check them. The code under
// test talks to a [Proxy] instead, which counts requests, slows them to a
// chosen [Link], fails them by [Rule], and adds what the real service does and
// Azurite does not.
package testbed

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"syscall"
	"testing"
	"time"
)

// Account is a storage account and its key.
type Account struct{ Name, Key string }

// The accounts that every Azurite started here has. The first is Azurite's own,
// with its published key.
var (
	DevAccount    = Account{"devstoreaccount1", "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw=="}
	SecondAccount = Account{"secondaccount", "dGhlIHNlY29uZCBhY2NvdW50IG9mIHRoZSB0ZXN0YmVkIQ=="}
)

// startTimeout allows for Node loading its modules on a busy machine.
const startTimeout = 2 * time.Minute

// keepGarbage runs before Azurite, which has no option for the interval of its garbage collector.
const keepGarbage = `
const program = require("fs").realpathSync(process.argv[1]);
const constants = require(require("path").join(program, "../utils/constants"));
if (!constants.DEFAULT_GC_INTERVAL_MS) throw new Error("this Azurite has no DEFAULT_GC_INTERVAL_MS");
constants.DEFAULT_GC_INTERVAL_MS = 24 * 60 * 60 * 1000;
`

// AzuriteOptions' zero value serves plain HTTP from memory.
type AzuriteOptions struct {
	OAuth  bool // serve TLS, and accept bearer tokens
	OnDisk bool // keep blobs in a temporary folder, for more data than memory holds
	// KeepGarbage stops Azurite from freeing the bytes of replaced and deleted blobs. It
	// does that every ten minutes, and may then answer nothing for a minute.
	KeepGarbage bool
}

// Azurite is a running emulator. Another process may use it by filling in the
// exported fields.
type Azurite struct {
	URL    string // scheme, host and port
	CACert string // with OAuth, the PEM certificate that it and its proxies present

	certificate *tls.Certificate
	process     *os.Process
	exited      chan struct{}
	dir         string
}

// StartAzurite starts Azurite on a free loopback port. It dies with this process.
func StartAzurite(o AzuriteOptions) (_ *Azurite, err error) {
	if testing.Testing() && flag.Parsed() && testing.Short() {
		return nil, errors.New("`make check` starts no Azurite: call testrun.Integration first")
	}
	program, err := findAzurite()
	if err != nil {
		return nil, err
	}
	a := &Azurite{exited: make(chan struct{})}
	if a.dir, err = os.MkdirTemp("", "azurite-"); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			a.Close()
		}
	}()

	// The long keep-alive stops Azurite from closing a connection just as it is reused.
	args := []string{"--blobHost", "127.0.0.1", "--blobPort", "0", "--blobKeepAliveTimeout", "3600", "--silent", "--disableTelemetry"}
	if o.OnDisk {
		args = append(args, "--location", a.dir)
	} else {
		args = append(args, "--inMemoryPersistence")
	}
	env := append(os.Environ(), fmt.Sprintf("AZURITE_ACCOUNTS=%s:%s;%s:%s", DevAccount.Name, DevAccount.Key, SecondAccount.Name, SecondAccount.Key),
		"NO_PROXY=127.0.0.1", "no_proxy=127.0.0.1")
	if o.OAuth {
		cert, key, err := a.writeCertificate()
		if err != nil {
			return nil, err
		}
		args = append(args, "--oauth", "basic", "--cert", cert, "--key", key)
		env = append(env, "NODE_EXTRA_CA_CERTS="+cert)
	}
	if o.KeepGarbage {
		script := filepath.Join(a.dir, "keep-garbage.js")
		if err := os.WriteFile(script, []byte(keepGarbage), 0o600); err != nil {
			return nil, err
		}
		env = append(env, fmt.Sprintf("NODE_OPTIONS=--require %q", script))
	}
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Env = a.dir, env
	return a, a.run(cmd)
}

var listening = regexp.MustCompile(`listens on (https?://127\.0\.0\.1:\d+)`)

// run starts cmd and waits until it names its address.
func (a *Azurite) run(cmd *exec.Cmd) error {
	output, w, err := os.Pipe()
	if err != nil {
		return err
	}
	defer func() { _ = output.Close() }()
	cmd.Stdout, cmd.Stderr = w, w
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	started := make(chan error)
	go func() {
		// Pdeathsig follows the thread that forked, so that thread must last.
		runtime.LockOSThread()
		defer close(a.exited)
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // it is always killed
		}
	}()
	if err := errors.Join(<-started, w.Close()); err != nil {
		return fmt.Errorf("cannot start Azurite: %w", err)
	}
	a.process = cmd.Process

	if err := output.SetReadDeadline(time.Now().Add(startTimeout)); err != nil {
		return err
	}
	var seen bytes.Buffer
	for lines := bufio.NewScanner(io.TeeReader(output, &seen)); lines.Scan(); {
		if match := listening.FindStringSubmatch(lines.Text()); match != nil {
			a.URL = match[1]
			rest := output
			output = nil
			go func() {
				_ = rest.SetReadDeadline(time.Time{})
				_, _ = io.Copy(io.Discard, rest) // until Azurite exits
				_ = rest.Close()
			}()
			return nil
		}
	}
	return fmt.Errorf("cannot start Azurite: it never listened, and said: %s", &seen)
}

// findAzurite prefers the copy that `make test` installs in the repository.
func findAzurite() (string, error) {
	dir, err := os.Getwd()
	for ; err == nil && dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err != nil {
			continue
		}
		if program, err := exec.LookPath(filepath.Join(dir, ".tools/node_modules/.bin/azurite-blob")); err == nil {
			return program, nil
		}
	}
	program, err := exec.LookPath("azurite-blob")
	if err != nil {
		return "", errors.New("azurite-blob is neither in .tools/node_modules/.bin nor on PATH; `make test` installs it, and so does `npm install --prefix .tools azurite`")
	}
	return program, nil
}

// writeCertificate borrows httptest's certificate for 127.0.0.1.
func (a *Azurite) writeCertificate() (certFile, keyFile string, err error) {
	server := httptest.NewTLSServer(nil)
	defer server.Close()
	a.certificate = &server.TLS.Certificates[0]
	key, err := x509.MarshalPKCS8PrivateKey(a.certificate.PrivateKey)
	if err != nil {
		return "", "", err
	}
	a.CACert = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: a.certificate.Certificate[0]}))
	certFile, keyFile = filepath.Join(a.dir, "cert.pem"), filepath.Join(a.dir, "key.pem")
	return certFile, keyFile, errors.Join(
		os.WriteFile(certFile, []byte(a.CACert), 0o600),
		os.WriteFile(keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600))
}

// Endpoint is the URL of DevAccount, with no proxy in between.
func (a *Azurite) Endpoint() string { return a.URL + "/" + DevAccount.Name }

// PID is Azurite's process ID.
func (a *Azurite) PID() int { return a.process.Pid }

// Close stops Azurite and removes its data.
func (a *Azurite) Close() {
	if a.process != nil {
		_ = a.process.Kill()
		<-a.exited
	}
	_ = os.RemoveAll(a.dir)
}

// transport reaches this Azurite, passing bodies on as they are stored.
func (a *Azurite) transport() *http.Transport {
	t := &http.Transport{
		DisableCompression:  true,
		MaxIdleConnsPerHost: 256,
		IdleConnTimeout:     time.Minute,
		ReadBufferSize:      64 << 10,
		WriteBufferSize:     64 << 10,
	}
	if a.CACert != "" {
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM([]byte(a.CACert))
		t.TLSClientConfig = &tls.Config{RootCAs: roots}
	}
	return t
}

func (a *Azurite) parsedURL() (*url.URL, error) {
	u, err := url.Parse(a.URL)
	if err != nil || u.Hostname() != "127.0.0.1" {
		return nil, fmt.Errorf("%q is not the URL of an Azurite on 127.0.0.1", a.URL)
	}
	return u, nil
}
