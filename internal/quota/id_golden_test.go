package quota_test

import (
	"testing"

	"github.com/ration/ration/internal/quota"
)

// These ids are stored. If one changed, a duplicate request would be charged again.
func TestNewIDMatchesStoredIDs(t *testing.T) {
	for requestID, expected := range map[string]string{
		"a":   "f828bc2d-fbba-b189-e2ba-27ae5ed6cdd5",
		"é\n": "92996efa-f184-9281-cd15-7fa87f1b1961",

		// A UUIDv7 keeps its timestamp, in every notation and with any variant.
		"019bb3ca-8a00-7000-8000-0123456789ab":          "019bb3ca-8a00-807e-e0b3-8889c489e086",
		"019BB3CA-8A00-7000-8000-0123456789AB":          "019bb3ca-8a00-8b3e-d1d1-1dd667466245",
		"019bb3ca8a00700080000123456789ab":              "019bb3ca-8a00-b893-9a56-e75af6149e77",
		"{019bb3ca-8a00-7000-8000-0123456789ab}":        "019bb3ca-8a00-d95a-7de9-873a0f681f17",
		"(019bb3ca-8a00-7000-8000-0123456789ab]":        "019bb3ca-8a00-dfbf-a012-7da237d3688d",
		"urn:uuid:019bb3ca-8a00-7000-8000-0123456789ab": "019bb3ca-8a00-6627-39b4-13f3f64c718b",
		"URN:UUID:019bb3ca-8a00-7000-8000-0123456789ab": "019bb3ca-8a00-4711-2b42-ed6c0dcdbccc",
		"019bb3ca-8a00-7000-0000-0123456789ab":          "019bb3ca-8a00-d5d7-cab0-5af023f1f24b",

		// Other versions and malformed UUIDs are only hashed.
		"019bb3ca-8a00-4000-8000-0123456789ab":          "ca6f579f-a746-1557-07c1-30d671b3b401",
		"urn:uuix:019bb3ca-8a00-7000-8000-0123456789ab": "43f93a17-782e-92aa-2c2f-350f825820bc",
		"019bb3ca-8a00-7000-8000-0123456789ag":          "78bb2b48-f15d-b941-5976-2a2955e63d25",
		"019bb3ca-8a00-7000-8000-0123456789ab0":         "ea1ce3ea-0ecf-ac89-9148-51bbfda00050",
		"019bb3ca_8a00_7000_8000_0123456789ab":          "2f721e5e-42da-97b6-2e12-8bf23ba9f223",
	} {
		if actual := quota.NewID("ann", requestID).String(); actual != expected {
			t.Errorf("NewID(ann, %q) = %s, expected %s", requestID, actual, expected)
		}
	}
}

func TestParseIDAcceptsEveryNotation(t *testing.T) {
	const canonical = "019bb3ca-8a00-807e-e0b3-8889c489e086"
	for _, text := range []string{canonical, "{" + canonical + "}", "URN:UUID:" + canonical, "019BB3CA8A00807EE0B38889C489E086"} {
		if id, err := quota.ParseID("reservation_id", text); err != nil || id.String() != canonical {
			t.Errorf("ParseID(%q) = %s, %v, expected %s", text, id, err, canonical)
		}
	}
	for _, text := range []string{"", "x", canonical + "0", "00000000-0000-0000-0000-000000000000"} {
		if _, err := quota.ParseID("reservation_id", text); err == nil {
			t.Errorf("ParseID(%q) succeeded, expected an error", text)
		}
	}
}
