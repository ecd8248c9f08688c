package quota

import (
	"testing"

	"github.com/ration/ration/internal/counter"
)

// A member's key is stored in ration.counters, and its hash in the shared counter's state.
func TestMemberKeysMatchStoredKeys(t *testing.T) {
	for _, c := range []struct {
		sharedSubject, member, expectedSubject string
		expectedHash                           uint64
	}{
		{"", "acme", "4:acme", 3874171376702570769},
		{"gpu", "", "0:gpu", 12844860255940423063},
		{`["a","b"]`, "é", `2:é["a","b"]`, 5200733973059633412},
	} {
		key := counter.BuildMemberKey(counter.Key{Limit: 4, Subject: c.sharedSubject}, c.member)
		if expected := (counter.Key{Limit: -4, Subject: c.expectedSubject}); key != expected {
			t.Errorf("BuildMemberKey = %+v, expected %+v", key, expected)
		}
		if hash := hashLoadKey(key); hash != c.expectedHash {
			t.Errorf("hashLoadKey of %q = %d, expected %d", key.Subject, hash, c.expectedHash)
		}
	}
}

func TestGroupMemberKeyMatchesStoredKey(t *testing.T) {
	key := counter.BuildGroupMemberKey(counter.Key{Limit: 4, Subject: "gpu"}, "eu", "Acme")
	if expected := (counter.Key{Limit: -4, Subject: "2,4:euAcmegpu"}); key != expected {
		t.Errorf("BuildGroupMemberKey = %+v, expected %+v", key, expected)
	}
}
