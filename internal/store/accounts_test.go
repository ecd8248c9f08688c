package store_test

import (
	"slices"
	"strings"
	"testing"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/account"
	"github.com/ration/ration/internal/store"
	"github.com/ration/ration/internal/testing/rationtest"
)

func TestImportBlocksNoCallAndYieldsToANewPolicy(t *testing.T) {
	t.Parallel()
	const policyYAML = "account: user\nlimits: {monthly: {per: user, unit: requests, window: billing month, max: 5, plans: {pro: 9}}}\n"
	ctx, s := t.Context(), rationtest.Start(t, policyYAML)
	rules, _, err := s.Store.LoadRules(ctx)
	requireNoError(t, err)
	reserve := func() {
		_, err := s.NewQuotaClient(0).Reserve(ctx, &rationv1.ReserveRequest{User: "ada"})
		requireNoError(t, err)
	}
	reserve()

	change := store.AccountChange{Rules: rules}
	updates := []account.Update{{ID: "ada", Plan: new("pro"), Anchor: new(account.Anchor("2026-01-15T00:00:00"))}, {ID: "bob"}}
	_, err = s.Store.ImportAccounts(ctx, func(writeBatch func([]account.Update) error) error {
		requireNoError(t, writeBatch(updates))
		reserve()
		s.ApplyPolicy(strings.Replace(policyYAML, "pro", "plus", 1))
		return nil
	}, change)
	if err == nil || !strings.Contains(err.Error(), "another policy was applied") {
		t.Errorf("got %v, expected the import to fail", err)
	}
	s.AssertRows("SELECT count(*) FROM ration.accounts", "0")

	change.Rules, _, err = s.Store.LoadRules(ctx)
	requireNoError(t, err)
	_, err = s.Store.ImportAccounts(ctx, func(writeBatch func([]account.Update) error) error { return writeBatch(updates) }, change)
	requireNoError(t, err)
	_, revision, isComplete, err := s.Store.ListChangedAccounts(ctx, 0, 1)
	if err != nil || isComplete {
		t.Errorf("with two changes and a bound of one, got %t, %v", isComplete, err)
	}
	_, err = s.Store.UpdateAccount(ctx, &account.Update{ID: "bob", Remove: true}, change)
	requireNoError(t, err)
	if ids, _, isComplete, err := s.Store.ListChangedAccounts(ctx, revision, 1); err != nil || !isComplete || !slices.Equal(ids, []string{"bob"}) {
		t.Errorf("after a removal, got %q, %t, %v", ids, isComplete, err)
	}
}
