package loopback_test

import (
	"testing"

	"github.com/ration/ration/internal/loopback"
)

func TestIsLocalAddress(t *testing.T) {
	for addr, expected := range map[string]bool{
		"127.0.0.1": true, "127.8.0.1:80": true, "::1": true, "[::1]": true, "[::1]:80": true, "LocalHost:80": true,
		"": false, ":80": false, "0.0.0.0:80": false, "[::]:80": false, "::1:80": false, "10.0.0.1:80": false,
		"localhost.example.com": false, "127.0.0.1.example.com:80": false,
	} {
		if actual := loopback.IsLocalAddress(addr); actual != expected {
			t.Errorf("IsLocalAddress(%q) = %v, expected %v", addr, actual, expected)
		}
	}
}
