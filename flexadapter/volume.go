package flexadapter

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"blobfused/internal/config"
)

// maxOptionsSize is many times a real call, and half of what Linux lets one
// argument hold.
const maxOptionsSize = 64 << 10

const (
	kubeletPrefix = "kubernetes.io/"
	secretPrefix  = "kubernetes.io/secret/"
)

// variables maps the keys of a Secret to the variables that blobfuse reads.
var variables = map[string]string{
	"accountname":        "AZURE_STORAGE_ACCOUNT",
	"accountkey":         "AZURE_STORAGE_ACCESS_KEY",
	"accountsastoken":    "AZURE_STORAGE_SAS_TOKEN",
	"blobendpoint":       "AZURE_STORAGE_BLOB_ENDPOINT",
	"authtype":           "AZURE_STORAGE_AUTH_TYPE",
	"identityclientid":   "AZURE_STORAGE_IDENTITY_CLIENT_ID",
	"identityobjectid":   "AZURE_STORAGE_IDENTITY_OBJECT_ID",
	"identityresourceid": "AZURE_STORAGE_IDENTITY_RESOURCE_ID",
}

// allowedOptions is what a manifest may hold under flexVolume.options.
var allowedOptions = []string{
	"container", "tmppath", "mountoptions", "driverpath",
	"accountname", "blobendpoint", "authtype", "identityclientid", "identityobjectid", "identityresourceid",
}

// authTypes leaves out those that would run a program or read a file on the node.
var authTypes = []string{"", config.AuthKey, config.AuthSAS, config.AuthManagedIdentity, config.AuthAnonymous}

// volume is the JSON of one mount call.
type volume struct {
	options map[string]string // from the manifest, by lower-case name
	env     map[string]string // from the Secret, else from options
	kubelet map[string]string // kubelet's own keys, without their prefix
}

func decodeVolume(text string) (volume, error) {
	if len(text) > maxOptionsSize {
		return volume{}, fmt.Errorf("the volume's options and Secret are larger than the limit of %d KiB", maxOptionsSize>>10)
	}
	var fields map[string]string
	if err := json.Unmarshal([]byte(text), &fields); err != nil || fields == nil {
		return volume{}, errors.New("the volume's options are not one JSON object of strings")
	}

	v := volume{options: map[string]string{}, env: map[string]string{}, kubelet: map[string]string{}}
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		var err error
		if name, ok := strings.CutPrefix(key, secretPrefix); ok {
			err = v.addSecret(strings.ToLower(name), fields[key])
		} else if name, ok := strings.CutPrefix(key, kubeletPrefix); ok {
			v.kubelet[name] = fields[key]
		} else {
			err = v.addOption(strings.ToLower(key), strings.TrimSpace(fields[key]))
		}
		if err != nil {
			return volume{}, err
		}
	}
	for name, variable := range variables {
		v.env[variable] = cmp.Or(v.env[variable], v.options[name])
	}
	return v, nil
}

func (v volume) addSecret(name, encoded string) error {
	variable, ok := variables[name]
	if !ok {
		return nil // a Secret may serve others too
	}
	value, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil {
		return fmt.Errorf("the Secret's %s is not base64", name)
	}
	v.env[variable] = string(value)
	return nil
}

func (v volume) addOption(name, value string) error {
	switch {
	case slices.Contains(allowedOptions, name):
		v.options[name] = value
		return nil
	case variables[name] != "":
		return fmt.Errorf("%s belongs in the Secret, not in the volume's options", name)
	}
	return config.Unknown("volume option", name, allowedOptions)
}

// mount gives the volume's settings, less the path, within the operator's policy.
// notes says what was asked for and left out.
func (v volume) mount(s config.Supervisor, nodeEnv func(string) string) (m config.Mount, notes []string, err error) {
	if !slices.Contains(authTypes, strings.ToLower(strings.TrimSpace(v.env[variables["authtype"]]))) {
		return m, nil, errors.New("a volume's authtype is key, sas, msi or anonymous")
	}
	args := []string{"--container-name=" + v.options["container"], "--tmp-path=" + v.options["tmppath"]}
	r, err := config.Parse(config.Input{
		Args:   append(args, strings.Fields(v.options["mountoptions"])...),
		Volume: true,
		Getenv: func(name string) string {
			if strings.HasSuffix(strings.ToLower(name), "_proxy") || name == "SSL_CERT_FILE" {
				return nodeEnv(name) // the way out of the node is the operator's, and no credential is
			}
			return v.env[name]
		},
	})
	switch {
	case err != nil:
		return m, nil, inVolumeTerms(err)
	case len(r.Args) > 0:
		return m, nil, errors.New("mountoptions holds a word that is not a flag; a FUSE option follows -o")
	case r.Mount.Container == "":
		return m, nil, errors.New("the volume has no container option")
	}

	m, notes = r.Mount, r.Warnings
	if err := v.applyKubelet(&m); err != nil {
		return m, nil, err
	}
	if v.options["driverpath"] != "" {
		notes = append(notes, "driverpath is not used")
	}
	note, err := applyPolicy(&m, s)
	return m, append(notes, note...), err
}

// applyKubelet comes after mountoptions, which cannot undo it.
func (v volume) applyKubelet(m *config.Mount) error {
	switch v.kubelet["readwrite"] {
	case "ro":
		m.ReadOnly = true
	case "rw", "":
	default:
		return errors.New(kubeletPrefix + "readwrite: want ro or rw")
	}
	if group := cmp.Or(v.kubelet["mounterArgs.FsGroup"], v.kubelet["fsGroup"]); group != "" {
		gid, err := config.ParseID(group)
		if err != nil {
			return fmt.Errorf("fsGroup: %w", err)
		}
		m.GID = &gid
	}
	m.AllowOther = true
	m.Pod = &config.Pod{Name: v.kubelet["pod.name"], Namespace: v.kubelet["pod.namespace"]}
	return nil
}

// inVolumeTerms names what a pod's author wrote, not the variable that it became.
func inVolumeTerms(err error) error {
	switch {
	case errors.Is(err, config.ErrNoAccount):
		return errors.New("no accountname: give the volume a secretRef to a Secret of type azure/blobfuse that has one")
	case errors.Is(err, config.ErrNoCredential):
		return errors.New("no credential: put accountkey or accountsastoken in the volume's Secret")
	case errors.Is(err, config.ErrHelp):
		return errors.New("--help is not allowed in a volume")
	}
	text := strings.Replace(err.Error(), "--container-name: ", "container: ", 1)
	for name, variable := range variables {
		text = strings.ReplaceAll(text, variable, name)
	}
	return errors.New(text)
}
