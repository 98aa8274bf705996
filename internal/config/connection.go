package config

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
)

const envConnection = "AZURE_STORAGE_CONNECTION_STRING"

// connection is a storage connection string.
type connection struct {
	account, endpoint, key, sas string
}

// emulator is what UseDevelopmentStorage=true stands for. The key is public.
var emulator = connection{
	account:  "devstoreaccount1",
	endpoint: "http://127.0.0.1:10000/devstoreaccount1",
	key:      "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw==",
}

func parseConnection(text string) (*connection, error) {
	parts := map[string]string{}
	for part := range strings.SplitSeq(text, ";") {
		name, value, ok := strings.Cut(part, "=")
		if !ok && strings.TrimSpace(part) != "" {
			return nil, errors.New("want Name=value parts, separated by semicolons")
		}
		parts[strings.ToLower(strings.TrimSpace(name))] = strings.TrimSpace(value)
	}
	if strings.EqualFold(parts["usedevelopmentstorage"], "true") {
		return new(emulator), nil
	}

	var c connection
	for _, field := range []struct {
		name  string
		to    *string
		parse func(string) (string, error)
	}{
		{"AccountName", &c.account, parseAccount},
		{"BlobEndpoint", &c.endpoint, parseEndpoint},
		{"AccountKey", &c.key, parseKey},
		{"SharedAccessSignature", &c.sas, parseSAS},
	} {
		if value := parts[strings.ToLower(field.name)]; value != "" {
			var err error
			if *field.to, err = field.parse(value); err != nil {
				return nil, fmt.Errorf("%s: %w", field.name, err)
			}
		}
	}
	if c.endpoint != "" {
		return &c, nil
	}
	if c.account == "" {
		return nil, errors.New("it has neither AccountName nor BlobEndpoint; in a shell, put it in quotes")
	}
	var err error
	c.endpoint, err = parseEndpoint(fmt.Sprintf("%s://%s.blob.%s",
		cmp.Or(parts["defaultendpointsprotocol"], "https"), c.account, cmp.Or(parts["endpointsuffix"], publicSuffix)))
	return &c, err
}

// fillFromConnection takes what nothing else gave. blobfuse does not read the
// variable and other tools do, so it may well be about another account, or in a
// form that only they know.
func (s *settings) fillFromConnection() error {
	given := *s
	_ = given.finishEndpoint() // an endpoint may name the account by itself
	if s.connectionErr != nil {
		if given.Account == "" || given.finishCredential() != nil {
			return s.connectionErr
		}
		s.warnings = append(s.warnings, fmt.Sprintf("%v; it is not used", s.connectionErr))
		return nil
	}
	c := s.connection
	if c == nil {
		return nil
	}
	own := newSettings(s.in)
	own.Account, own.Endpoint = c.account, c.endpoint
	if own.finishEndpoint() == nil && given.Account != "" && given.Account != own.Account {
		s.warnings = append(s.warnings, "the connection string is for another account, and is not used")
		return nil
	}
	s.Account, s.Endpoint = cmp.Or(s.Account, own.Account), cmp.Or(s.Endpoint, c.endpoint)
	if s.detectKind() == "" {
		s.Credential.Key, s.Credential.SAS = c.key, c.sas
	}
	return nil
}
