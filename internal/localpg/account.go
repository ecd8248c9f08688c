package localpg

import (
	"fmt"
	"os"
	"os/user"
	"strconv"
	"syscall"
)

// account is the operating-system user that runs Postgres, which refuses to run as root. A nil
// credential means the current user.
type account struct {
	credential *syscall.Credential
}

// findAccount returns the current user, unless that is root. For root it returns the owner of an
// existing cluster, or else the user postgres, or else the user nobody.
func findAccount(dir *directory) (account, error) {
	if os.Geteuid() != 0 {
		return account{}, nil
	}
	if info, err := os.Stat(dir.joinPath(clusterDir)); err == nil {
		if owner := info.Sys().(*syscall.Stat_t); owner.Uid != 0 {
			return account{&syscall.Credential{Uid: owner.Uid, Gid: owner.Gid}}, nil
		}
	}
	u, err := user.Lookup("postgres")
	if err != nil {
		u, err = user.Lookup("nobody")
	}
	if err != nil {
		return account{}, fmt.Errorf("root cannot run Postgres, and there is no user to run it as: %w", err)
	}
	// Both are decimal on Unix; nobody is -2 on macOS.
	uid, _ := strconv.Atoi(u.Uid)
	gid, _ := strconv.Atoi(u.Gid)
	return account{&syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}}, nil
}

// chown makes the account the owner of f.
func (a account) chown(f *os.File) error {
	if a.credential == nil {
		return nil
	}
	return f.Chown(int(a.credential.Uid), int(a.credential.Gid))
}
