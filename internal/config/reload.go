package config

import "errors"

// Source is what a mount with a config file was made from. Like a Credential it
// holds secrets, and belongs in memory and on the socket only.
type Source struct {
	File    string            `json:"file"`
	Program string            `json:"program,omitempty"`
	Args    []string          `json:"args,omitempty"`
	Env     map[string]string `json:"env,omitempty"`
	Dir     string            `json:"dir,omitempty"`
}

// String keeps secrets out of anything formatted with %v.
func (s Source) String() string { return s.File }

// ConfigFile is the absolute path of the file that Reload reads, or "".
func (m Mount) ConfigFile() string {
	if m.Source == nil {
		return ""
	}
	return m.Source.File
}

// Reload returns m with the credential that its command would give now. Every
// other setting lasts until the unmount.
func (m Mount) Reload() (Mount, error) {
	s := m.Source
	if s == nil {
		return m, nil
	}
	r, err := Parse(Input{Program: s.Program, Args: s.Args, Dir: s.Dir, Getenv: func(name string) string { return s.Env[name] }})
	if err != nil {
		return m, err
	}
	if r.Mount.Endpoint != m.Endpoint || r.Mount.Account != m.Account {
		return m, errors.New("the config file now names another account or endpoint; unmount and mount again to use it")
	}
	m.Credential = r.Mount.Credential
	return m, nil
}
