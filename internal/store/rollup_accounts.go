package store

import (
	"encoding/binary"
	"slices"
	"strconv"
	"strings"

	pg "github.com/ration/ration/internal/pgpipeline"
	"github.com/ration/ration/internal/quota"
)

// This file has the rollup's sums by account: their columns in the queue, their keys, and their pages.
//
// An account's billing limits usually have the same window and markup, and so the same deltas.
// Those are stored once, with a list of the limits.

const (
	accountDaySumKind  = 'a'
	accountUserSumKind = 'b'
)

// accountColumnSet is the fields of ration.charge_deltas whose names start with account.
type accountColumnSet struct {
	account, period, limitIDs, dayNumber, user, model, price *pg.Array
	spend                                                    spendColumns
}

func newAccountColumnSet(r *pg.Request) accountColumnSet {
	return accountColumnSet{
		r.NewArray(pg.Text), r.NewArray(pg.Time), r.NewArray(pg.Text), r.NewArray(pg.Int32),
		r.NewArray(pg.Text), r.NewArray(pg.Text), r.NewArray(pg.Int64), newSpendColumns(r),
	}
}

func (c *accountColumnSet) appendDeltas(charge *quota.ChargeDelta) {
	for i, d := range charge.AccountDeltas {
		differsOnlyInLimit := func(other quota.AccountDelta) bool {
			return other.Period == d.Period && other.Spend == d.Spend && other.Price == d.Price
		}
		if slices.ContainsFunc(charge.AccountDeltas[:i], differsOnlyInLimit) {
			continue
		}
		limitIDs, separator := make([]byte, 0, 64), byte('{')
		for _, other := range charge.AccountDeltas[i:] {
			if differsOnlyInLimit(other) {
				limitIDs, separator = strconv.AppendInt(append(limitIDs, separator), int64(other.Limit), 10), ','
			}
		}
		c.account.AppendText(d.Account)
		c.period.AppendTime(d.Period)
		c.limitIDs.AppendBytesOrNull(append(limitIDs, '}'))
		c.dayNumber.AppendInt32(int32(charge.CreatedAt / microsPerHour / 24))
		c.user.AppendText(d.User)
		c.model.AppendText(charge.Labels[quota.LabelModel])
		c.price.AppendInt64(d.Price)
		c.spend.appendSpend(d.Spend)
	}
}

// sumAccountDeltas adds the deltas in the last columns of a row of the queue to sums.
func sumAccountDeltas(row *pg.Row, sums *roundSums) {
	accounts, periods, limitIDs, dayNumbers := row.ReadArray(), row.ReadArray(), row.ReadArray(), row.ReadArray()
	users, models, prices := row.ReadArray(), row.ReadArray(), row.ReadArray()
	requests, tokens, cost := row.ReadArray(), row.ReadArray(), row.ReadArray()
	for i, account := range accounts {
		hourNumber, price := 24*dayNumbers.ReadInt32(), prices.ReadInt64()
		spend := quota.Spend{Requests: requests.ReadInt64(), Tokens: tokens.ReadInt64(), CostNanoUSD: cost.ReadInt64()}
		sums.magnitude += max(price, -price)
		addSum := func(kind byte, user []byte) {
			sums.key = append(append(append(appendKeyPrefix(sums.key[:0], hourNumber, kind), account...), 0), periods[i]...)
			sums.key = append(append(append(append(append(sums.key, user...), 0), models[i]...), 0), limitIDs[i]...)
			sums.addSpend(sums.key, spend).price += price
		}
		if addSum(accountDaySumKind, nil); len(users[i]) > 0 {
			addSum(accountUserSumKind, users[i])
		}
	}
}

// encodeAccountKeys returns the fields of the keys of page, and the prices.
func encodeAccountKeys(r *pg.Request, page []keyedSum) []pg.Param {
	accounts, periods, users := r.NewArray(pg.Text), r.NewArray(pg.Time), r.NewArray(pg.Text)
	models, limitIDs, prices := r.NewArray(pg.Text), r.NewArray(pg.Text), r.NewArray(pg.Int64)
	for _, sum := range page {
		account, rest, _ := strings.Cut(sum.key[keyPrefixSize:], "\x00")
		user, modelAndLimits, _ := strings.Cut(rest[8:], "\x00")
		model, limits, _ := strings.Cut(modelAndLimits, "\x00")
		accounts.AppendText(account)
		periods.AppendInt64(int64(binary.BigEndian.Uint64([]byte(rest[:8])))) // The key has Postgres's own encoding.
		users.AppendTextOrNull(user)
		models.AppendText(model)
		limitIDs.AppendText(limits)
		prices.AppendInt64(sum.price)
	}
	return []pg.Param{accounts.Encode(), periods.Encode(), users.Encode(), models.Encode(), limitIDs.Encode(), prices.Encode()}
}
