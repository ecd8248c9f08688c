package store

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"maps"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/quota"
)

// Action says who sets an override or a pause, why, and how.
type Action struct {
	Actor     string
	Reason    string
	RequestID string // unless empty, a duplicate changes nothing
	DryRun    bool
}

// actionNote is the part of an event's detail that comes from its [Action].
type actionNote struct {
	Reason    string `json:"reason,omitempty"`
	RequestID string `json:"id,omitempty"`
}

func (a Action) getNote() actionNote { return actionNote{a.Reason, a.RequestID} }

// actionSpec describes one kind of action to [Store.commitAction].
type actionSpec struct {
	kind           string
	revisionColumn string // of ration.settings
	arguments      any    // its JSON tells a duplicate from a reused request id
	user           string
	labels         map[string]string
	// apply makes the change, and returns the event's detail. It returns nil if nothing changes.
	apply func(pgx.Tx) (detail any, err error)
}

var errActionIDReused = &quota.Error{
	Code: quota.AlreadyExists, Reason: "REQUEST_ID_REUSED", Message: "request_id was used with other arguments: give each change its own",
}

// ActionResult is the outcome of an [Action], or what it would be after a dry run.
type ActionResult struct {
	IsChanged   bool // for a duplicate, as the first call reported it
	IsDuplicate bool
}

// commitAction applies spec at most once for each request id, and logs it.
func (s *Store) commitAction(ctx context.Context, action Action, spec actionSpec) (result ActionResult, err error) {
	arguments, err := json.Marshal(spec.arguments)
	if err != nil {
		return result, err
	}
	digest := sha256.Sum256(arguments)
	err = s.commitChange(ctx, func(tx pgx.Tx) error {
		// The lock on ration.settings makes a concurrent duplicate wait for this transaction.
		if err := s.advanceRevision(ctx, tx, spec.revisionColumn); err != nil {
			return err
		}
		var isSame bool
		err := tx.QueryRow(ctx, s.loadSQL("find_action_request"), spec.kind, action.RequestID, digest[:]).Scan(&isSame, &result.IsChanged)
		switch result.IsDuplicate = err == nil; {
		case result.IsDuplicate && isSame:
			return errUnchanged
		case result.IsDuplicate:
			return errActionIDReused
		case !errors.Is(err, pgx.ErrNoRows):
			return err
		}
		detail, err := spec.apply(tx)
		if err != nil {
			return err
		}
		if result.IsChanged = detail != nil; action.DryRun || !result.IsChanged && action.RequestID == "" {
			return errUnchanged
		}
		var batch pgx.Batch
		if action.RequestID != "" { // Even an action that changed nothing must not take effect when it is retried.
			batch.Queue(s.loadSQL("add_action_request"), spec.kind, action.RequestID, digest[:], result.IsChanged)
		}
		if result.IsChanged {
			encoded, err := json.Marshal(detail)
			if err != nil {
				return err
			}
			batch.Queue(s.loadSQL("log_scoped_action"), spec.kind, action.Actor, string(encoded), newScope(spec.user, spec.labels))
		}
		return tx.SendBatch(ctx, &batch).Close()
	})
	return result, err
}

// newScope returns the value of ration.actions.scope.
func newScope(user string, labels map[string]string) map[string]string {
	scope := make(map[string]string, len(labels)+1)
	maps.Copy(scope, labels)
	if user != "" {
		scope[ByUser] = user
	}
	return scope
}
