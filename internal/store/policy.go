package store

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
)

// StoredPolicy is one version of the policy.
type StoredPolicy struct {
	Version   int32
	AppliedAt time.Time
	Actor     string
	Policy    *policy.Policy
}

// HasSource reports whether the version is readable and has exactly that text.
func (p StoredPolicy) HasSource(source []byte) bool {
	return p.Policy != nil && bytes.Equal(p.Policy.Source, source)
}

// PolicyChange is the argument of [Store.ApplyPolicyChange].
type PolicyChange struct {
	Policy    *policy.Policy
	Actor     string
	Message   string   // stored in the event
	Forced    []string // the failed checks that the operator overrode; stored in the event
	IfVersion *int32   // the version that must be in force; zero means no policy
	DryRun    bool
}

type policyEvent struct {
	ApplyResult
	Message string   `json:"message,omitempty"`
	Forced  []string `json:"forced,omitempty"`
}

// ApplyResult is the outcome of [Store.ApplyPolicy].
type ApplyResult struct {
	Version     int32    `json:"version"` // in force afterwards; after a dry run, the one that would be
	Changes     []string `json:"changes"`
	IsUnchanged bool     `json:"-"` // the file is the one in force, so there is no new version
}

// GetPolicy returns a version of the policy; zero means the one in force. It returns
// [quota.ErrNoPolicy] if there is none. If [IsPolicyUnreadable] holds for the error,
// every field of stored but Policy is set.
func (s *Store) GetPolicy(ctx context.Context, version int32) (stored StoredPolicy, err error) {
	err = s.transact(ctx, func(tx pgx.Tx) error {
		stored, err = s.readPolicy(ctx, tx, version)
		return err
	})
	return stored, err
}

func (s *Store) readPolicy(ctx context.Context, tx pgx.Tx, version int32) (p StoredPolicy, err error) {
	var source string
	err = tx.QueryRow(ctx, s.loadSQL("get_policy"), version).Scan(&p.Version, &p.AppliedAt, &p.Actor, &source)
	switch {
	case errors.Is(err, pgx.ErrNoRows) && version == 0:
		return p, quota.ErrNoPolicy
	case errors.Is(err, pgx.ErrNoRows):
		return p, &quota.Error{Code: quota.NotFound, Reason: "POLICY_NOT_FOUND", Message: fmt.Sprintf("version %d of the policy does not exist", version)}
	case err != nil:
		return p, err
	}
	if p.Policy, err = policy.ParseStored(fmt.Sprintf("policy version %d", p.Version), []byte(source)); err != nil {
		return p, newUnreadablePolicyError(p.Version, err)
	}
	return p, nil
}

// ApplyPolicy is [Store.ApplyPolicyChange] with no precondition and no message.
func (s *Store) ApplyPolicy(ctx context.Context, p *policy.Policy, actor string, dryRun bool) (ApplyResult, error) {
	return s.ApplyPolicyChange(ctx, PolicyChange{Policy: p, Actor: actor, DryRun: dryRun})
}

// ApplyPolicyChange puts a policy in force on every replica, even if the one in force
// is unreadable. If it changes what a stored limit counts, the error is a
// [*policy.Error] that lacks only the file's name.
func (s *Store) ApplyPolicyChange(ctx context.Context, change PolicyChange) (result ApplyResult, err error) {
	p := change.Policy
	err = s.changeRules(ctx, func(tx pgx.Tx) error {
		old, err := s.readPolicy(ctx, tx, 0)
		switch {
		case err != nil && !errors.Is(err, quota.ErrNoPolicy) && !IsPolicyUnreadable(err):
			return err
		case old.HasSource(p.Source):
			result = ApplyResult{Version: old.Version, IsUnchanged: true}
			return errUnchanged
		case change.IfVersion != nil && *change.IfVersion != old.Version:
			return NewVersionMismatch(*change.IfVersion, old.Version)
		}
		result = ApplyResult{Version: old.Version + 1, Changes: policy.DescribeChanges(old.Policy, p)}
		if err := s.addLimits(ctx, tx, p); err != nil {
			return err
		}
		if change.DryRun {
			return errUnchanged
		}
		if _, err := tx.Exec(ctx, s.loadSQL("add_policy"), result.Version, change.Actor, string(p.Source)); err != nil {
			return err
		}
		return logAction(ctx, s, tx, "policy", change.Actor, policyEvent{result, change.Message, change.Forced})
	})
	return result, err
}

// addLimits stores the shape of each new limit, and checks that of each known one.
func (s *Store) addLimits(ctx context.Context, tx pgx.Tx, p *policy.Policy) error {
	shapes, unreadable, err := s.readShapes(ctx, tx)
	if err != nil {
		return err
	}
	known := make(map[string]policy.Shape, len(shapes))
	for _, shape := range shapes {
		known[shape.Name] = shape
	}
	batch, insert := &pgx.Batch{}, s.loadSQL("add_limit")
	for _, l := range p.Limits {
		if cause := unreadable[l.Name]; cause != nil {
			return &policy.Error{Line: l.Line, Message: fmt.Sprintf("the stored definition of limit %q cannot be read (%v): rename the limit", l.Name, cause)}
		}
		if stored, ok := known[l.Name]; ok {
			if err := l.CheckUnchanged(stored); err != nil {
				return &policy.Error{Line: l.Line, Message: err.Error()}
			}
			continue
		}
		w, zone := l.Window, ""
		if w.Kind == policy.Calendar {
			zone = w.Zone.String()
		}
		var tokenWeights []int64
		if l.TokenWeights != nil {
			tokenWeights = l.TokenWeights[:]
		}
		batch.Queue(insert, l.Name, l.Per, l.Unit.String(), w.String(), w.Length, zone, w.ResetDay, tokenWeights)
	}
	return tx.SendBatch(ctx, batch).Close()
}

const (
	reasonPolicyUnreadable = "POLICY_UNREADABLE"
	reasonVersionMismatch  = "POLICY_VERSION_MISMATCH"
)

// newUnreadablePolicyError is a failed precondition and not an outage, so that
// fail-open clients do not switch limits off.
func newUnreadablePolicyError(version int32, cause error) error {
	return &quota.Error{Code: quota.Precondition, Reason: reasonPolicyUnreadable, Message: fmt.Sprintf(
		"version %d of the stored policy cannot be read (%v): run the release that applied it, or replace it with `ration policy apply`",
		version, cause)}
}

// IsPolicyUnreadable reports whether err means that a stored policy does not parse.
func IsPolicyUnreadable(err error) bool { return hasReason(err, reasonPolicyUnreadable) }

// NewVersionMismatch returns the error for an apply that expected another version in force.
func NewVersionMismatch(expected, actual int32) error {
	state := fmt.Sprintf("version %d is in force", actual)
	if actual == 0 {
		state = "there is no policy"
	}
	return &quota.Error{Code: quota.Precondition, Reason: reasonVersionMismatch, Message: fmt.Sprintf(
		"if_version is %d, but %s: compare with `ration policy show`, then apply with if_version %d", expected, state, actual)}
}

// IsVersionMismatch reports whether err is from [NewVersionMismatch].
func IsVersionMismatch(err error) bool { return hasReason(err, reasonVersionMismatch) }

func hasReason(err error, reason string) bool {
	known, ok := errors.AsType[*quota.Error](err)
	return ok && known.Reason == reason
}
