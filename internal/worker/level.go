package worker

import (
	"context"
	"log/slog"
	"math"
)

// withLevel returns log with a mount's own --log-level, if it has one.
func withLevel(log *slog.Logger, name string) *slog.Logger {
	var level slog.Level
	if name == "off" {
		level = math.MaxInt
	} else if level.UnmarshalText([]byte(name)) != nil {
		return log
	}
	return slog.New(leveled{log.Handler(), level})
}

type leveled struct {
	slog.Handler
	level slog.Level
}

func (h leveled) Enabled(_ context.Context, level slog.Level) bool { return level >= h.level }

func (h leveled) WithAttrs(attrs []slog.Attr) slog.Handler {
	return leveled{h.Handler.WithAttrs(attrs), h.level}
}

func (h leveled) WithGroup(name string) slog.Handler {
	return leveled{h.Handler.WithGroup(name), h.level}
}
