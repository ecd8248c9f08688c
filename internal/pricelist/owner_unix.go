//go:build unix

package pricelist

import (
	"io/fs"
	"os"
	"syscall"
)

// copyOwner gives file the group and the owner of original, as far as the process is permitted to.
func copyOwner(file *os.File, original fs.FileInfo) {
	if stat, ok := original.Sys().(*syscall.Stat_t); ok {
		_ = file.Chown(-1, int(stat.Gid))
		_ = file.Chown(int(stat.Uid), -1)
	}
}
