package report

import (
	"context"
	"strings"

	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

const maxMatches = 20

// Matches is the result of a search.
type Matches struct {
	Users, Accounts               []string
	HasMoreUsers, HasMoreAccounts bool
	ReservationID                 string
}

// SearchIDs finds the users and the accounts whose ids start with query, and the call whose id it is.
func (r *Reporter) SearchIDs(ctx context.Context, query string) (m Matches, err error) {
	if err := quota.CheckText("query", query, true); err != nil {
		return m, err
	}
	err = r.runRead(ctx, func(ctx context.Context) error {
		if id, err := quota.ParseID("query", strings.TrimSpace(query)); err == nil {
			found, err := r.store.ReadReservations(ctx, []quota.ID{id})
			if err != nil {
				return err
			}
			if len(found) > 0 {
				m.ReservationID = id.String()
			}
		}
		return r.store.ReadIndexedReport(ctx, func(report *store.Report) (err error) {
			if m.Users, err = report.SearchUsers(ctx, query, maxMatches+1); err == nil {
				m.Accounts, err = report.SearchAccounts(ctx, query, maxMatches+1)
			}
			return err
		})
	})
	m.Users, m.HasMoreUsers = truncateList(m.Users, maxMatches)
	m.Accounts, m.HasMoreAccounts = truncateList(m.Accounts, maxMatches)
	return m, err
}

func truncateList[T any](list []T, maxLength int) (_ []T, isTruncated bool) {
	return list[:min(len(list), maxLength)], len(list) > maxLength
}
