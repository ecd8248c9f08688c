package report

import (
	"cmp"
	"context"
	"math"
	"slices"

	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

const maxUnpricedCount = 50

// UnpricedUsage is a missing price, and the sums of the charges that lacked it.
type UnpricedUsage struct {
	quota.MissingPrice
	Requests, Tokens int64
}

// listUnpricedUsage returns the missing prices of a ranking whose charges sum to total. Those
// with the most tokens come first.
func listUnpricedUsage(ctx context.Context, report *store.Report, ranking store.Ranking, total quota.Spend) ([]UnpricedUsage, error) {
	rows, err := report.ListUnpricedSpend(ctx, ranking)
	if err != nil {
		return nil, err
	}
	sums := map[quota.MissingPrice]UnpricedUsage{}
	for _, row := range rows {
		for _, missing := range quota.ParseMissingPrices(row.Value) {
			sum := sums[missing]
			sums[missing] = UnpricedUsage{missing, sum.Requests + row.Requests, sum.Tokens + min(row.Tokens, math.MaxInt64-sum.Tokens)}
		}
	}
	var unpriced []UnpricedUsage
	for _, sum := range sums {
		isRefunded := sum.Item == "" && sum.Requests == 0 && sum.Tokens == 0
		// A service that names no models and has no costs counts only tokens, so it lacks no price.
		if !isRefunded && (sum.Model != "" || total.CostNanoUSD > 0) {
			unpriced = append(unpriced, sum)
		}
	}
	slices.SortFunc(unpriced, func(a, b UnpricedUsage) int {
		return cmp.Or(cmp.Compare(b.Tokens, a.Tokens), cmp.Compare(a.Model, b.Model), cmp.Compare(a.Item, b.Item))
	})
	return unpriced[:min(len(unpriced), maxUnpricedCount)], nil
}
