package store

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"slices"
	"strconv"
	"strings"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/credit"
	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/jsonstring"
	"github.com/ration/ration/internal/packed"
	pg "github.com/ration/ration/internal/pgpipeline"
	"github.com/ration/ration/internal/quota"
)

// This file converts credits and allocations to and from their columns.

// encodeCreditWrites returns a ration.credit_writes for the wallets of changed.
func encodeCreditWrites(r *pg.Request, changed []*counter.Counter) pg.Param {
	var owners []*counter.Counter
	for _, c := range changed {
		if c.Wallet != nil {
			owners = append(owners, c)
		}
	}
	// Every replica locks credits in the same order. The windows of a subject share one wallet.
	slices.SortFunc(owners, func(a, b *counter.Counter) int {
		return cmp.Or(cmp.Compare(a.Limit, b.Limit), strings.Compare(a.Subject, b.Subject))
	})
	owners = slices.CompactFunc(owners, func(a, b *counter.Counter) bool { return a.Wallet == b.Wallet })

	var (
		limitID, subject, grantedAt       = r.NewArray(pg.Int32), r.NewArray(pg.Text), r.NewArray(pg.Time)
		id, amount, until                 = r.NewArray(pg.Text), r.NewArray(pg.Int64), r.NewArray(pg.Time)
		delta, isRevoked, isUnpredictable = r.NewArray(pg.Int64), r.NewArray(pg.Bool), r.NewArray(pg.Bool)
	)
	for _, c := range owners {
		for w := range c.Wallet.ListWrites() {
			var created credit.Credit
			if w.IsNew {
				created = *w.Credit
			}
			limitID.AppendInt32(c.Limit)
			subject.AppendText(c.Subject)
			grantedAt.AppendTime(dbtime.Time(w.Source))
			id.AppendTextOrNull(created.ID)
			amount.AppendInt64OrNull(created.Amount)
			until.AppendTimeOrNull(created.Until)
			delta.AppendInt64(w.Delta)
			isRevoked.AppendTrueOrNull(w.IsRevoked)
			isUnpredictable.AppendTrueOrNull(w.IsUnpredictable)
		}
	}
	return r.EncodeColumns(limitID, subject, grantedAt, id, amount, until, delta, isRevoked, isUnpredictable)
}

// decodeCredit adds to the wallet of c the columns of ration.read_counters that follow credit_granted_at.
func decodeCredit(row *pg.Row, grantedAt dbtime.Time, c *counter.Counter) {
	if row.ReadBytes(); c.Wallet == nil { // A credit has no revision.
		c.Wallet = new(credit.Wallet)
	}
	c.Wallet.LoadCredit(credit.Credit{
		Source: credit.Source(grantedAt), Allocated: row.ReadInt64(), Amount: row.ReadInt64(), Until: row.ReadTime(),
		ID: row.ReadText(), IsRevoked: row.ReadBool(),
	})
}

// appendStack appends the array literal of ration.counters.allocations, or nothing if stack is empty.
func appendStack(b []byte, stack credit.Stack) []byte {
	if len(stack) == 0 {
		return b
	}
	separator := byte('{')
	for _, segment := range stack {
		b = strconv.AppendInt(append(b, separator), int64(segment.Source), 10)
		b, separator = strconv.AppendInt(append(b, ','), segment.Start, 10), ','
	}
	return append(b, '}')
}

// decodeStack converts the elements of ration.counters.allocations.
func decodeStack(values []int64) (stack credit.Stack, err error) {
	if len(values)%2 != 0 {
		return nil, packed.ErrCorrupt
	}
	for pair := range slices.Chunk(values, 2) {
		stack = append(stack, credit.Segment{Source: credit.Source(pair[0]), Start: pair[1]})
	}
	return stack, nil
}

// readInts reads a column of type bigint[].
func readInts(row *pg.Row) (values []int64) {
	for elements := row.ReadArray(); len(elements) > 0; {
		values = append(values, elements.ReadInt64())
	}
	return values
}

// appendAllocations appends the JSON of ration.history.allocations, or nothing if there are none.
func appendAllocations(b []byte, allocations []quota.Allocation) []byte {
	if len(allocations) == 0 {
		return b
	}
	separator := byte('[')
	for _, a := range allocations {
		b = strconv.AppendInt(append(b, separator, '['), int64(a.Limit), 10)
		b = strconv.AppendInt(append(b, ','), int64(a.Period), 10)
		b = jsonstring.AppendQuoted(append(b, ','), a.Subject)
		b = strconv.AppendInt(append(b, ','), int64(a.Source), 10)
		b, separator = append(strconv.AppendInt(append(b, ','), a.Amount, 10), ']'), ','
	}
	return append(b, ']')
}

func decodeAllocations(text []byte) ([]quota.Allocation, error) {
	if len(text) == 0 {
		return nil, nil
	}
	var entries [][5]jsontext.Value
	if err := json.Unmarshal(text, &entries); err != nil {
		return nil, err
	}
	allocations := make([]quota.Allocation, len(entries))
	for i, entry := range entries {
		a := &allocations[i]
		for j, field := range [...]any{&a.Limit, (*int64)(&a.Period), &a.Subject, &a.Source, &a.Amount} {
			if err := json.Unmarshal(entry[j], field); err != nil {
				return nil, err
			}
		}
	}
	return allocations, nil
}
