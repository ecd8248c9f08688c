package main

import (
	"testing"

	"github.com/ration/ration/internal/testing/rationtest"
)

func TestCommandsUseTheFirstReadyAddress(t *testing.T) {
	t.Parallel()
	// Each replica has its own database, so the output shows which one answered.
	first := rationtest.Start(t, "limits: {first: {unit: requests, window: day, max: 1}}").Replicas[0]
	second := rationtest.Start(t, "limits: {second: {unit: requests, window: day, max: 1}}").Replicas[0]
	sh := shell{t, []string{"--addr", first.GetGRPCAddr() + "," + second.GetGRPCAddr(), "--key", rationtest.AdminKey}}

	first.Drain() // It still answers calls, but is not ready.
	sh.assertCommand(0, "second day", "status", "--user=alice")
	sh.assertCommand(0, "", "audit")
	second.Drain()
	sh.assertCommand(exitFailed, "no address is ready: "+first.GetGRPCAddr()+": ", "status", "--user=alice")
	shell{t, nil}.assertCommand(exitFailed, "--addr: entry 2 of 2 is empty", "status", "--user=alice", "--addr", first.GetGRPCAddr()+",")
}
