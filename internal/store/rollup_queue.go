package store

import (
	"bytes"
	"context"
	"slices"
	"time"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/jsonstring"
	pg "github.com/ration/ration/internal/pgpipeline"
	"github.com/ration/ration/internal/quota"
)

// This file encodes and decodes the rows of ration.rollup_queue.

const (
	microsPerHour = dbtime.Time(time.Hour / time.Microsecond)
	// maxSharedLabelSets is how many of a row's sets of labels are searched for each delta.
	maxSharedLabelSets = 16
)

// encodeChargeDeltas returns a ration.charge_deltas.
func encodeChargeDeltas(r *pg.Request, deltas []quota.ChargeDelta) pg.Param {
	var (
		labelSets, labelSet = r.NewArray(pg.Text), r.NewArray(pg.Int32)
		hourNumber, userID  = r.NewArray(pg.Int32), r.NewArray(pg.Text)
		spend, accounts     = newSpendColumns(r), newAccountColumnSet(r)
		buffer, sharedSets  = make([]byte, 0, 2048), make([][]byte, 0, maxSharedLabelSets)
		setCount            int
	)
	for i := range deltas {
		d := &deltas[i]
		labels := appendChargeLabels(buffer, d)
		index := slices.IndexFunc(sharedSets, func(set []byte) bool { return bytes.Equal(set, labels) })
		if index < 0 {
			labelSets.AppendBytesOrNull(labels)
			index, setCount = setCount, setCount+1
			if index < maxSharedLabelSets {
				sharedSets, buffer = append(sharedSets, labels), labels[len(labels):]
			}
		}
		labelSet.AppendInt32(int32(index + 1))
		hourNumber.AppendInt32(int32(d.CreatedAt / microsPerHour))
		userID.AppendText(d.User)
		spend.appendSpend(d.Spend)
		accounts.appendDeltas(d)
	}
	return r.EncodeColumns(labelSets, labelSet, hourNumber, userID, spend.requests, spend.tokens, spend.cost,
		accounts.account, accounts.period, accounts.limitIDs, accounts.dayNumber, accounts.user, accounts.model, accounts.price,
		accounts.spend.requests, accounts.spend.tokens, accounts.spend.cost)
}

// missingPricesLabel is the label under which the sums keep what an unpriced charge lacked. No
// call can have a label with an empty name, and the views leave it out.
const missingPricesLabel = ""

// appendChargeLabels appends the labels of d to the empty slice b, as a JSON object. The labels that
// the call did not send come last, which saves the copy that [quota.AddDefaultCaller] makes.
func appendChargeLabels(b []byte, d *quota.ChargeDelta) []byte {
	if b = appendLabels(b, d.Labels); len(b) == 0 {
		b = append(b, "{}"...)
	}
	if d.IsUnpriced {
		b = appendLastMember(b, missingPricesLabel, d.MissingPrices)
	}
	if _, hasCaller := d.Labels[quota.LabelCaller]; !hasCaller && d.Actor != "" {
		b = appendLastMember(b, quota.LabelCaller, d.Actor)
	}
	return b
}

// appendLastMember adds a member to the JSON object that is all of b.
func appendLastMember(b []byte, name, value string) []byte {
	if b = b[:len(b)-1]; len(b) > 1 {
		b = append(b, ',')
	}
	return append(jsonstring.AppendQuoted(append(jsonstring.AppendQuoted(b, name), ':'), value), '}')
}

// spendColumns has one array for each field of [quota.Spend].
type spendColumns struct{ requests, tokens, cost *pg.Array }

func newSpendColumns(r *pg.Request) spendColumns {
	return spendColumns{r.NewArray(pg.Int64), r.NewArray(pg.Int64), r.NewArray(pg.Int64)}
}

func (c spendColumns) appendSpend(s quota.Spend) {
	c.requests.AppendInt64(s.Requests)
	c.tokens.AppendInt64(s.Tokens)
	c.cost.AppendInt64(s.CostNanoUSD)
}

func (c spendColumns) encodeParams() []pg.Param {
	return []pg.Param{c.requests.Encode(), c.tokens.Encode(), c.cost.Encode()}
}

// queueKey identifies a row of ration.rollup_queue.
type queueKey struct {
	queuedAt dbtime.Time
	id       [16]byte
}

// sumQueueRow adds the deltas in the columns that follow a row's key to sums.
func sumQueueRow(row *pg.Row, sums *roundSums) error {
	labelSets, labelSet, hourNumber, userID := row.ReadArray(), row.ReadArray(), row.ReadArray(), row.ReadArray()
	requests, tokens, cost := row.ReadArray(), row.ReadArray(), row.ReadArray()

	// Consecutive deltas with the same labels and day are added to the sums by label together.
	var runSpend quota.Spend
	for i, user := range userID {
		labels, hour := labelSets[labelSet.ReadInt32()-1], hourNumber.ReadInt32()
		spend := quota.Spend{Requests: requests.ReadInt64(), Tokens: tokens.ReadInt64(), CostNanoUSD: cost.ReadInt64()}
		sums.addByUser(hour, user, labels, spend)
		runSpend.Add(spend)
		if nextSet, nextHour := labelSet, hourNumber; i+1 < len(userID) && nextHour.ReadInt32() == hour && bytes.Equal(labelSets[nextSet.ReadInt32()-1], labels) {
			continue
		}
		if err := sums.addByLabel(hour, labels, runSpend); err != nil {
			return err
		}
		runSpend = quota.Spend{}
	}
	sumAccountDeltas(row, sums)
	return nil
}

// RollupBacklog describes the rollup queue, which all replicas share.
type RollupBacklog struct {
	Now               time.Time // real time, by the database's clock
	OldestAt          time.Time // when the oldest row was queued; zero if there is none
	ChargesPerSecond  int       // over the last 200 ms
	LastRoundDuration time.Duration
}

// GetAge returns the age of the oldest row, which is zero only if there is none.
func (b RollupBacklog) GetAge() time.Duration {
	if b.OldestAt.IsZero() {
		return 0
	}
	return max(b.Now.Sub(b.OldestAt), time.Millisecond)
}

// GetRollupBacklog reads the backlog. While someone holds a snapshot, deleted rows stay in the
// queue. They are skipped unless isFullScan is set, but so is a row whose commit took over a second.
func (s *Store) GetRollupBacklog(ctx context.Context, isFullScan bool) (b RollupBacklog, err error) {
	var oldestAt *time.Time
	err = s.pool.QueryRow(ctx, s.ResolveNames("SELECT * FROM ration.read_rollup_backlog($1)"), isFullScan).
		Scan(&b.Now, &oldestAt, &b.ChargesPerSecond, &b.LastRoundDuration)
	if oldestAt != nil {
		b.OldestAt = *oldestAt
	}
	return b, err
}
