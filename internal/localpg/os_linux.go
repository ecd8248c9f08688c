package localpg

import "syscall"

// inheritedDirPath reaches the data directory without passing through its
// parents, such as /root, which Postgres's account may not enter.
const inheritedDirPath = "/proc/self/fd/3"

// stopWithParent makes the kernel shut Postgres down if this process is killed.
func stopWithParent(attr *syscall.SysProcAttr) { attr.Pdeathsig = fastShutdown }
