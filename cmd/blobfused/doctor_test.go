package main

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"blobfused/internal/control"
)

func TestAdviceForTheDeviceFitsItsFault(t *testing.T) {
	for errno, want := range map[syscall.Errno]string{
		syscall.ENOENT: "modprobe", syscall.ENODEV: "modprobe", syscall.EACCES: "chmod", syscall.EPERM: "--device",
	} {
		if got := deviceAdvice(&os.PathError{Err: errno}); !strings.Contains(got, want) {
			t.Errorf("%v: got %q, want %q", errno, got, want)
		}
	}
}

func TestSupervisorThatAnswersMayStillBeUnwell(t *testing.T) {
	var e examination
	e.status(control.Status{WorkerError: "the worker does not answer"})
	e.status(control.Status{Mounts: []control.MountStatus{{}, {MountReport: control.MountReport{LeaseLost: true}}}})
	if e.failures != 2 {
		t.Errorf("%d failures, want 2", e.failures)
	}
}
