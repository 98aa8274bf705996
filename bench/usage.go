package main

import (
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// cpuTime is the user and system time that the processes have used.
func cpuTime(pids []int) (total time.Duration, err error) {
	for _, pid := range pids {
		// The clock that clock_getcpuclockid(3) names; /proc counts in steps of 10 ms.
		var now unix.Timespec
		if err := unix.ClockGettime(^int32(pid)<<3|2, &now); err != nil {
			return 0, fmt.Errorf("server %d has gone: %w", pid, err)
		}
		total += time.Duration(now.Nano())
	}
	return total, nil
}

// peakMemory adds up the most that each process has had resident.
func peakMemory(pids []int) (int64, error) { return sumField(pids, "status", "VmHWM") }

// proportionalMemory counts a page that the processes share only once.
func proportionalMemory(pids []int) (int64, error) { return sumField(pids, "smaps_rollup", "Pss") }

func sumField(pids []int, file, field string) (total int64, err error) {
	for _, pid := range pids {
		text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file))
		if err != nil {
			return 0, err
		}
		var n int64
		_, value, _ := strings.Cut(string(text), "\n"+field+":")
		if _, err := fmt.Sscan(value, &n); err != nil {
			return 0, fmt.Errorf("server %d has no %s: %w", pid, field, err)
		}
		total += n * kib
	}
	return total, nil
}
