package fs

import (
	"bytes"
	"fmt"
	"runtime"
	"strconv"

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

// opening says whether a thread is in open or execve, as opposed to stat.
func opening(pid uint32) bool {
	var buf [16]byte
	for range 100 {
		number, _, _ := bytes.Cut(readProc(pid, "syscall", buf[:]), []byte(" "))
		if bytes.HasPrefix(number, []byte("running")) { // it has yet to fall asleep on our reply
			_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
			continue
		}
		const sysOpenAMD64 = 2
		n, _ := strconv.Atoi(string(number))
		return n == unix.SYS_OPENAT || n == unix.SYS_OPENAT2 || n == unix.SYS_EXECVE || n == sysOpenAMD64 && runtime.GOARCH == "amd64"
	}
	return false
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
