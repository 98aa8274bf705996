package config

import (
	"errors"
	"math"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// No parser in this file repeats its input in an error: a secret that was
// pasted into the wrong place must not reach a log.

func parseBool(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "t", "yes", "on", "1":
		return true, nil
	case "false", "f", "no", "off", "0":
		return false, nil
	}
	return false, errors.New("want true or false")
}

var decimal = regexp.MustCompile(`^[0-9]+(\.[0-9]+)?$`)

// maxSeconds is about 68 years, which stands for "for ever" and leaves room to
// add it to a time.
const maxSeconds = math.MaxInt32

// parseSeconds reads blobfuse's plain seconds, and Go's "90s" or "2m".
func parseSeconds(text string) (time.Duration, error) {
	if decimal.MatchString(text) {
		seconds, _ := strconv.ParseFloat(text, 64) // too large gives +Inf
		return time.Duration(min(seconds, maxSeconds) * float64(time.Second)), nil
	}
	if d, err := time.ParseDuration(text); err == nil && d >= 0 {
		return min(d, maxSeconds*time.Second), nil
	}
	return 0, errors.New("want seconds, such as 120, or a duration, such as 2m")
}

func parseMiB(text string) (int64, error) {
	n, err := strconv.ParseUint(strings.TrimSuffix(text, ".0"), 10, 40)
	if err != nil || n == 0 {
		return 0, errors.New("want a whole number of MiB above 0, such as 10240")
	}
	return int64(n) << 20, nil
}

func parseAbsolute(text string) (string, error) {
	if !filepath.IsAbs(text) {
		return "", errors.New("want an absolute path")
	}
	return filepath.Clean(text), nil
}

func parseLogLevel(text string) (string, error) {
	switch strings.TrimPrefix(strings.ToLower(text), "log_") {
	case "debug", "trace":
		return "debug", nil
	case "info":
		return "info", nil
	case "warn", "warning":
		return "warn", nil
	case "err", "error", "crit":
		return "error", nil
	case "off":
		return "off", nil
	}
	return "", errors.New("want debug, info, warn, error or off")
}

var hostPattern = regexp.MustCompile(`^((\*\.)?[a-z0-9]([a-z0-9.-]*[a-z0-9])?|\[[0-9a-f:.]+\])(:[0-9]{1,5})?$`)

func parseHostPattern(text string) (string, error) {
	text = strings.ToLower(text)
	if !hostPattern.MatchString(text) {
		return "", errors.New("want host, host:port or *.suffix, with no scheme or path")
	}
	return text, nil
}
