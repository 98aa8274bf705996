package keeper

import (
	"fmt"
	"log/slog"
	"math"
	"os"
	"path/filepath"

	"github.com/coreos/go-systemd/v22/journal"

	"blobfused/internal/config"
)

const (
	logName = "blobfused.log"
	// maxLogSize bounds the log file, and the one before it.
	maxLogSize = 10 << 20
)

// openLog returns the supervisor's logger, and where it writes.
func openLog(s config.Supervisor, detached bool) (*slog.Logger, string, error) {
	options := &slog.HandlerOptions{Level: parseLevel(s.LogLevel)}
	path := s.LogFile
	if path == "" {
		underSystemd, _ := journal.StderrIsJournalStream()
		switch {
		case (underSystemd || detached && os.Getenv(config.EnvStateDir) == "") && journal.Enabled():
			return slog.New(&journalHandler{level: options.Level, send: journal.Send}), "journald", nil
		case !detached:
			return slog.New(slog.NewTextHandler(os.Stderr, options)), "stderr", nil
		}
		path = filepath.Join(s.StateDir, logName)
	}
	file := &logFile{path: path, limit: maxLogSize}
	if err := file.open(); err != nil {
		return nil, "", fmt.Errorf("cannot open the log: %w", err)
	}
	return slog.New(slog.NewTextHandler(file, options)), path, nil
}

func parseLevel(name string) (level slog.Level) {
	if name == "off" {
		return math.MaxInt
	}
	_ = level.UnmarshalText([]byte(name)) // package config has checked it; the default is info
	return level
}

// logFile moves to path.1 when it is full. Its handler orders the writes.
type logFile struct {
	path  string
	limit int64
	file  *os.File
}

func (l *logFile) open() error {
	file, err := os.OpenFile(l.path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	if l.file != nil {
		_ = l.file.Close()
	}
	l.file = file
	return nil
}

func (l *logFile) Write(line []byte) (int, error) {
	if info, err := l.file.Stat(); err == nil && info.Mode().IsRegular() && info.Size()+int64(len(line)) > l.limit {
		if os.Rename(l.path, l.path+".1") != nil {
			_ = l.file.Truncate(0) // the bound matters more than the history
		}
		_ = l.open() // else the old file goes on
	}
	return l.file.Write(line)
}
