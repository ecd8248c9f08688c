package preflight

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/store"
)

// checkAccounts returns a hazard for each setting of accounts that applies under current, and
// would not under next.
func checkAccounts(ctx context.Context, db *store.Store, current, next *policy.Policy) (hazards []string, err error) {
	if current.Account == "" {
		return nil, nil
	}
	counts, err := db.CountAccounts(ctx)
	if err != nil || counts.Total == 0 {
		return nil, err
	}
	if next.Account != current.Account {
		return []string{fmt.Sprintf("`account: %s` names %s, whose settings stop applying when that key is changed or removed",
			current.Account, formatCount(counts.Total, "account"))}, nil
	}
	for _, plan := range slices.Sorted(maps.Keys(counts.ByPlan)) {
		_, currentErr := current.FindPlan(plan)
		if _, nextErr := next.FindPlan(plan); currentErr == nil && nextErr != nil {
			hazards = append(hazards, fmt.Sprintf("plan %q is the plan of %s, and the policy no longer names it: see `ration account list --plan`",
				plan, formatCount(counts.ByPlan[plan], "account")))
		}
	}
	for _, limit := range slices.Sorted(maps.Keys(counts.ByLimit)) {
		if current.GetLimit(limit) != nil && next.GetLimit(limit) == nil {
			hazards = append(hazards, fmt.Sprintf("limit %q has a maximum in %s, which stops applying when it is removed or renamed",
				limit, formatCount(counts.ByLimit[limit], "account")))
		}
	}
	return hazards, nil
}
