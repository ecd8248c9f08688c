//go:build !linux

package localpg

import "syscall"

const inheritedDirPath = ""

// stopWithParent has no kernel support here; the next Start stops an orphan.
func stopWithParent(*syscall.SysProcAttr) {}
