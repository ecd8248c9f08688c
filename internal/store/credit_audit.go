package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/counter"
	"github.com/ration/ration/internal/credit"
	"github.com/ration/ration/internal/dbtime"
	pg "github.com/ration/ration/internal/pgpipeline"
	"github.com/ration/ration/internal/quota"
)

// This file reads and repairs ration.credit_balances for an audit.

// StoredCredit is a row of ration.credit_balances. Its Key is a wallet's.
type StoredCredit struct {
	counter.Key
	credit.Credit
}

// ScanCredits calls onPage with each page of credits, in key order, and the snapshot that it was
// read in. The last page is empty, and covers all later keys.
func (s *Store) ScanCredits(ctx context.Context, onPage func([]StoredCredit, *Snapshot) error) error {
	var page []StoredCredit
	for after := (StoredCredit{Key: firstKey}); ; after = page[len(page)-1] {
		var snapshot *Snapshot
		page = page[:0]
		err := s.readPage(ctx, "scan_credits", func(r *pg.Row) {
			if encoded := r.ReadBytes(); snapshot == nil {
				snapshot = readSnapshot(encoded)
			}
			if !r.IsNull() {
				page = append(page, StoredCredit{quota.GetWalletKey(counter.Key{Limit: r.ReadInt32(), Subject: r.ReadText()}), credit.Credit{
					Source: credit.Source(r.ReadTime()), ID: r.ReadText(), Amount: r.ReadInt64(), Allocated: r.ReadInt64(),
					IsRevoked: r.ReadBool(), Until: r.ReadTime(),
				}})
			}
		}, pg.EncodeInt32(after.Limit), pg.EncodeText(after.Subject), pg.EncodeTime(dbtime.Time(after.Source)))
		if err == nil {
			err = onPage(page, snapshot)
		}
		if err != nil || len(page) == 0 {
			return err
		}
	}
}

// CreditRepair is a change to one credit that is not an event of the history.
type CreditRepair struct {
	Spec    *counter.Spec
	Subject string
	// Stored is the row as an audit read it, and Expected is what the history had added up to by then.
	Stored, Expected    credit.Credit
	Actor               string
	ExpectedRepairCount int64 // as in [CounterRepair]
}

// RepairCredit applies the difference to the credit, and logs an event of kind "repair", in one transaction.
func (s *Store) RepairCredit(ctx context.Context, r *CreditRepair) error {
	return s.commitRepair(ctx, r.ExpectedRepairCount, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, s.loadSQL("repair_write_credit"), pgx.NamedArgs{
			"limit_id": r.Spec.ID, "subject": r.Subject, "granted_at": time.UnixMicro(int64(r.Expected.Source)), "id": r.Expected.ID,
			"amount": r.Expected.Amount, "allocated_delta": r.Expected.Allocated - r.Stored.Allocated, "until": r.Expected.Until.ToStd(),
			"is_revoked": r.Expected.IsRevoked, "sets_revoked": r.Expected.IsRevoked != r.Stored.IsRevoked,
		})
		if err == nil {
			err = s.advanceRevision(ctx, tx, "overrides_revision")
		}
		if err != nil {
			return err
		}
		formatAmounts := func(c *credit.Credit) map[string]string {
			return map[string]string{"amount": r.Spec.Unit.FormatAmount(c.Amount), "allocated": r.Spec.Unit.FormatAmount(c.Allocated)}
		}
		return logAction(ctx, s, tx, "repair", r.Actor, repairEvent{
			Limit: r.Spec.Name, Subject: r.Subject, Credit: r.Expected.ID, Before: formatAmounts(&r.Stored), After: formatAmounts(&r.Expected),
		})
	})
}
