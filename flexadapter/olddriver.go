package flexadapter

import (
	"errors"
	"fmt"
	"path/filepath"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// unmountOldDrivers frees a volume that was mounted before this driver took the
// old one's place, or its pod could never be deleted. It acts only in kubelet's
// folder for this driver, and never forces: blobfuse may still be uploading.
func unmountOldDrivers(path string) error {
	if filepath.Base(filepath.Dir(path)) != DriverDir {
		return nil
	}
	mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return m.Mountpoint != path, false })
	if err != nil || len(mounts) == 0 || mounts[len(mounts)-1].FSType == "fuse.blobfused" {
		return err
	}
	err = unix.Unmount(path, unix.UMOUNT_NOFOLLOW)
	if errors.Is(err, unix.EBUSY) {
		err = unix.Unmount(path, unix.UMOUNT_NOFOLLOW|unix.MNT_DETACH)
	}
	if err != nil {
		return fmt.Errorf("cannot unmount the old driver's volume: %w", err)
	}
	return nil
}
