package keeper

import (
	"context"
	"log/slog"
	"slices"
	"strconv"
	"strings"

	"github.com/coreos/go-systemd/v22/journal"
)

// journalHandler sends each record to journald, with every attribute both in the
// message and as a field BLOBFUSED_NAME.
type journalHandler struct {
	level slog.Leveler
	send  func(string, journal.Priority, map[string]string) error
	attrs []slog.Attr
	group string // ends in a dot
}

func (h *journalHandler) Enabled(_ context.Context, level slog.Level) bool {
	return level >= h.level.Level()
}

func (h *journalHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	with := *h
	with.attrs = slices.Clone(h.attrs)
	for _, a := range attrs {
		with.attrs = append(with.attrs, slog.Attr{Key: h.group + a.Key, Value: a.Value})
	}
	return &with
}

func (h *journalHandler) WithGroup(name string) slog.Handler {
	with := *h
	with.group += name + "."
	return &with
}

func (h *journalHandler) Handle(_ context.Context, r slog.Record) error {
	message := []string{r.Message}
	fields := map[string]string{"SYSLOG_IDENTIFIER": programName}
	add := func(key string, value slog.Value) {
		text := value.Resolve().String()
		fields["BLOBFUSED_"+strings.Map(fieldRune, strings.ToUpper(key))] = text
		if quoted := strconv.Quote(text); text == "" || strings.Contains(text, " ") || len(quoted) != len(text)+2 {
			text = quoted
		}
		message = append(message, key+"="+text)
	}
	for _, a := range h.attrs {
		add(a.Key, a.Value)
	}
	r.Attrs(func(a slog.Attr) bool {
		add(h.group+a.Key, a.Value)
		return true
	})
	return h.send(strings.Join(message, " "), priority(r.Level), fields)
}

func fieldRune(r rune) rune {
	if 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' {
		return r
	}
	return '_'
}

func priority(level slog.Level) journal.Priority {
	switch {
	case level >= slog.LevelError:
		return journal.PriErr
	case level >= slog.LevelWarn:
		return journal.PriWarning
	case level >= slog.LevelInfo:
		return journal.PriInfo
	}
	return journal.PriDebug
}
