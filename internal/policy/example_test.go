package policy_test

import (
	"fmt"
	"log"

	"github.com/ration/ration/internal/policy"
)

func ExampleParse() {
	_, err := policy.Parse("policy.yaml", []byte(`limits:
  daily-tokens:
    unit: tokens
    windw: day
    max: 100_000
`))
	fmt.Println(err)
	// Output: policy.yaml:4: unknown key `windw`: did you mean `window`?
}

func ExamplePolicy_MatchLimits() {
	p, err := policy.Parse("policy.yaml", []byte(`limits:
  images: {per: user, when: {feature: image}, unit: requests, window: rolling 24h, max: 5}
  spend: {per: user, unit: usd, window: month, max: 0.50, plans: {pro: 20}}
  videos: {per: user, when: {feature: video}, unit: requests, window: week, max: 1}
`))
	if err != nil {
		log.Fatal(err)
	}
	for _, limit := range p.MatchLimits(nil, "ada", map[string]string{"feature": "image"}) {
		maximum, _ := limit.GetAllowance("free")
		fmt.Println(limit.Name, limit.Unit.FormatAmount(maximum), limit.Unit, limit.Window)
	}
	// Output:
	// images 5 requests rolling 24h
	// spend 0.5 usd month
}
