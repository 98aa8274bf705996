package fs

import (
	"bytes"
	"fmt"
	"runtime"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// This file asks /proc what FUSE does not say about a caller.

func readProc(pid uint32, file string, buf []byte) []byte {
	fd, err := unix.Open("/proc/"+strconv.Itoa(int(pid))+"/"+file, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	defer func() { _ = unix.Close(fd) }()
	n, _ := unix.Read(fd, buf)
	return buf[:max(n, 0)]
}

// dying says whether a thread has a signal pending that will end it.
func dying(pid uint32) bool {
	status := readProc(pid, "status", make([]byte, 16<<10))
	mask := func(field string) uint64 {
		_, rest, _ := bytes.Cut(status, []byte("\n"+field+":\t"))
		line, _, _ := bytes.Cut(rest, []byte("\n"))
		bits, _ := strconv.ParseUint(string(line), 16, 64)
		return bits
	}
	harmless := mask("SigBlk") | mask("SigIgn") | mask("SigCgt")
	for _, s := range []unix.Signal{
		unix.SIGCHLD, unix.SIGCONT, unix.SIGURG, unix.SIGWINCH, unix.SIGSTOP, unix.SIGTSTP, unix.SIGTTIN, unix.SIGTTOU,
	} {
		harmless |= 1 << (s - 1)
	}
	return (mask("SigPnd")|mask("ShdPnd"))&^harmless != 0
}

// inOpen says whether a thread is in open or execve, and with which flags if
// /proc shows them.
func inOpen(pid uint32) (flags uint64, ok bool) {
	var buf [96]byte
	var words [][]byte // the call's number, then its arguments
	for try := range 100 {
		if words = bytes.Fields(readProc(pid, "syscall", buf[:])); len(words) != 1 {
			break
		}
		// "running": it has yet to fall asleep on our reply, and may be waiting for a core.
		if try < 50 {
			_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
		} else {
			time.Sleep(time.Millisecond)
		}
	}
	if len(words) < 4 {
		return 0, false
	}
	word := func(i int) uint64 {
		n, _ := strconv.ParseUint(string(words[i]), 0, 64)
		return n
	}
	const sysOpenAMD64, sysCreatAMD64 = 2, 85
	switch number := word(0); {
	case number == unix.SYS_OPENAT:
		return word(3), true
	case number == sysOpenAMD64 && runtime.GOARCH == "amd64":
		return word(2), true
	case number == sysCreatAMD64 && runtime.GOARCH == "amd64":
		return unix.O_TRUNC, true
	default:
		return 0, number == unix.SYS_OPENAT2 || number == unix.SYS_EXECVE
	}
}

// opening says whether a thread is in open or execve, as opposed to stat.
func opening(pid uint32) bool {
	_, ok := inOpen(pid)
	return ok
}

// truncating says whether a thread is surely in an open with O_TRUNC.
func truncating(pid uint32) bool {
	flags, _ := inOpen(pid)
	return flags&unix.O_TRUNC != 0
}

// redirected says whether a thread has a file as its standard input, output or
// error, as a shell does when it closes the descriptor that it opened.
func redirected(pid uint32, ino uint64) bool {
	var buf [256]byte
	want := fmt.Appendf(nil, "\nino:\t%d\n", ino)
	for _, fd := range []string{"1", "2", "0"} {
		if bytes.Contains(readProc(pid, "fdinfo/"+fd, buf[:]), want) {
			return true
		}
	}
	return false
}
