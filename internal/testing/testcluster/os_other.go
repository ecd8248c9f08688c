//go:build !linux

package testcluster

import "syscall"

func newKillWithParentAttr() *syscall.SysProcAttr { return nil }
