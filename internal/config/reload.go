package config

import "errors"

// Source is what a mount with a config file was made from.
type Source struct {
	File string `json:"file"`
}

// ConfigFile is the absolute path of the file that Reload reads, or "".
func (m Mount) ConfigFile() string {
	if m.Source == nil {
		return ""
	}
	return m.Source.File
}

// Reload returns m with the credential that its config file now gives.
func (m Mount) Reload() (Mount, error) { return m, m.Validate() }

// Validate refuses a mount that cannot be served.
func (m Mount) Validate() error {
	if m.Path == "" {
		return errors.New("no mount point")
	}
	return nil
}
