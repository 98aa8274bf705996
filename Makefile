PREFIX ?= /usr/local
# mount(8) looks for its helpers in /sbin only.
SBINDIR ?= $(if $(filter /usr /usr/local,$(PREFIX)),/sbin,$(PREFIX)/sbin)
VERSION ?= $(shell scripts/version)
BINARY ?= bin/blobfused
GOLANGCI_LINT ?= golangci-lint

SOURCES := go.mod go.sum $(shell find azure cache cmd flexadapter fs internal -name '*.go' ! -name '*_test.go')
GO_BUILD = CGO_ENABLED=0 go build -trimpath -ldflags '-s -w -X main.version=$(VERSION)'

.PHONY: build blobfused blobfused-csi check api test test-azure chaos demo bench e2e test-node lint install uninstall package clean azurite nfpm test-tools

build: blobfused blobfused-csi

blobfused:
	$(GO_BUILD) -o $(BINARY) ./cmd/blobfused

blobfused-csi:
	$(GO_BUILD) -o $(dir $(BINARY))blobfused-csi ./cmd/blobfused-csi

# For "make && sudo make install", where root may have no Go.
$(BINARY): $(SOURCES)
	$(GO_BUILD) -o $(BINARY) ./cmd/blobfused

# The tests that need no mount, server or root: see testrun.Integration.
check:
	go test -short -timeout 90s $(ARGS) ./...

# Compares the exported Go API with that of each commit in scripts/releases.txt.
api:
	scripts/check-api

# ./test runs alone, as it holds the product to its deadlines. It builds blobfused with
# the race detector; its own code is built like the release, which shares the build cache.
# SLOW=1 adds the tests marked with testrun.Slow, and the second run in a pid namespace.
test: SLOW ?= $(if $(findstring -run,$(ARGS)),1,0)
test: build test-tools
	scripts/as-root env BLOBFUSED_SLOW=$(SLOW) go test -race -vet=off -count=1 -p 4 -timeout 30m $(ARGS) $$(go list ./... | grep -vx blobfused/test)
	scripts/as-root env BLOBFUSED_SLOW=$(SLOW) CGO_ENABLED=0 go test -trimpath -vet=off -count=1 -timeout 60m $(ARGS) ./test

# The contract tests, against the account in AZURE_STORAGE_ACCOUNT if there is one.
test-azure: export BLOBFUSED_OWN_ACCOUNT = 1
test-azure: export KEEP_ENV = BLOBFUSED_OWN_ACCOUNT,BLOBFUSED_ENCRYPTION_SCOPE,AZURE_STORAGE_ACCOUNT,AZURE_STORAGE_ACCESS_KEY,AZURE_STORAGE_BLOB_ENDPOINT
test-azure: azurite
	scripts/as-root go test -v -count=1 -p 1 -run '^TestContract' $(ARGS) ./azure ./test

# The long form of every test, with a fresh seed unless one is given.
chaos: BLOBFUSED_SEED ?= $(shell od -An -N4 -tu4 /dev/urandom | tr -d ' ')
chaos: build test-tools
	scripts/as-root env BLOBFUSED_LONG=1 BLOBFUSED_SEED=$(BLOBFUSED_SEED) CGO_ENABLED=0 go test -trimpath -vet=off -count=1 -p 1 -timeout 6h $(ARGS) ./...

demo: blobfused azurite
	scripts/demo

bench: blobfused azurite
	go run ./bench $(ARGS)

e2e: build azurite
	e2e/run $(ARGS)

test-node: blobfused azurite nfpm
	scripts/as-root test/node/run $(ARGS)

# A cache shared with another checkout would report that one's findings.
lint: export GOLANGCI_LINT_CACHE = $(CURDIR)/.tools/lint-cache
lint:
	tags=$$(scripts/build-tags) && go vet -tags "$$tags" ./... && $(GOLANGCI_LINT) run --build-tags "$$tags" ./...

install: $(BINARY)
	packaging/install '$(BINARY)' '$(DESTDIR)' '$(PREFIX)' '$(SBINDIR)'

uninstall:
	packaging/install --remove '$(DESTDIR)' '$(PREFIX)' '$(SBINDIR)'

package: nfpm
	packaging/build '$(VERSION)' $(ARCHES)

clean:
	rm -rf bin dist

azurite:
	scripts/install-azurite

nfpm:
	scripts/install-nfpm

test-tools: azurite nfpm
	scripts/install-test-tools
	grep '^[0-9a-f]' scripts/releases.txt | xargs -n 1 scripts/build-release >/dev/null
