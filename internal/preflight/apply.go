package preflight

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/ration/ration/internal/dbtime"
	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

const (
	policyCheckTimeout = 15 * time.Second
	maxMessageBytes    = 4096
)

// ApplyOptions are the operator's choices for [ApplyPolicy].
type ApplyOptions struct {
	Actor     string
	Message   string // kept in the event
	IfVersion *int32 // the version that must be in force; zero means no policy
	DryRun    bool
	Force     bool // apply the policy even if there are Hazards
}

// Findings are the results of checking a policy, one sentence each.
type Findings struct {
	Hazards  []string // reject the policy unless it is forced
	Warnings []string
}

// ApplyResult is the outcome of [ApplyPolicy].
type ApplyResult struct {
	store.ApplyResult
	Findings
}

// ApplyPolicy checks next and puts it in force. If another apply commits between
// the check and the write, next is checked again against that version.
func ApplyPolicy(ctx context.Context, db *store.Store, next *policy.Policy, options ApplyOptions) (ApplyResult, error) {
	if err := options.validateFields(); err != nil {
		return ApplyResult{}, err
	}
	for {
		result, err := tryApplyPolicy(ctx, db, next, options)
		if options.IfVersion != nil || !store.IsVersionMismatch(err) {
			return result, err
		}
	}
}

func (o *ApplyOptions) validateFields() error {
	switch {
	case o.IfVersion != nil && *o.IfVersion < 0:
		return quota.NewInvalidFieldError("if_version", "is negative: give the version in force, or 0 if there is no policy")
	case len(o.Message) > maxMessageBytes:
		return quota.NewInvalidFieldError("message", fmt.Sprintf("has %d bytes: shorten it to at most %d", len(o.Message), maxMessageBytes))
	case strings.Contains(o.Message, "\x00") || !utf8.ValidString(o.Message):
		return quota.NewInvalidFieldError("message", "contains a NUL byte or invalid UTF-8: remove it")
	}
	return nil
}

func tryApplyPolicy(ctx context.Context, db *store.Store, next *policy.Policy, options ApplyOptions) (result ApplyResult, err error) {
	current, err := db.GetPolicy(ctx, 0)
	switch {
	case err != nil && !store.IsPolicyUnreadable(err) && !errors.Is(err, quota.ErrNoPolicy):
		return result, err
	case current.HasSource(next.Source):
		// Nothing changes, so a retry succeeds whatever IfVersion is.
	case options.IfVersion != nil && *options.IfVersion != current.Version:
		return result, store.NewVersionMismatch(*options.IfVersion, current.Version)
	default:
		if result.Findings, err = checkPolicy(ctx, db, next); store.IsPolicyUnreadable(err) {
			// Every call fails already, so nothing may block the replacement.
			result.Warnings = []string{fmt.Sprintf("version %d cannot be read, so the new policy was not compared with it or with recent calls", current.Version)}
		} else if err != nil {
			result.Hazards = append(result.Hazards, "the policy was not checked against overrides, grants, accounts and recent calls: "+err.Error())
		}
	}

	// A rejected policy still gets a dry run, because an error that force cannot
	// overrule, such as a changed window, is the one to report.
	isRejected := len(result.Hazards) > 0 && !options.Force
	result.ApplyResult, err = db.ApplyPolicyChange(ctx, store.PolicyChange{
		Policy: next, Actor: options.Actor, Message: options.Message, Forced: result.Hazards,
		IfVersion: &current.Version, DryRun: options.DryRun || isRejected,
	})
	if err == nil && isRejected && !result.IsUnchanged {
		err = newUnsafePolicyError(result.Findings)
	}
	return result, err
}

// checkPolicy compares next with the policy in force, if there is one.
func checkPolicy(ctx context.Context, db *store.Store, next *policy.Policy) (Findings, error) {
	ctx, cancel := context.WithTimeout(ctx, policyCheckTimeout)
	defer cancel()
	rules, now, err := db.LoadRules(ctx)
	if err != nil || rules.Policy == nil {
		return Findings{}, err
	}
	traffic, err := readTraffic(ctx, db, now, "")
	if err != nil {
		return Findings{}, err
	}
	findings, err := checkCalls(ctx, traffic, rules.Policy, next)
	if err != nil {
		return Findings{}, err
	}
	unseenLabels, err := checkLabelNames(ctx, traffic, next)
	if err != nil {
		return Findings{}, err
	}
	orphanedSettings, err := checkAccounts(ctx, db, rules.Policy, next)
	if err != nil {
		return Findings{}, err
	}
	removedLimits, err := checkRemovedLimits(ctx, db, rules, next, now)
	return Findings{
		Hazards:  truncateFindings(slices.Concat(removedLimits, orphanedSettings, findings.Hazards)),
		Warnings: truncateFindings(slices.Concat(unseenLabels, findings.Warnings)),
	}, err
}

func newUnsafePolicyError(findings Findings) error {
	return &quota.Error{Code: quota.Precondition, Reason: "POLICY_UNSAFE", Message: fmt.Sprintf(
		"the policy was not applied:\n  %s\nCorrect the policy, or set force (--force) to apply it as it is",
		strings.Join(findings.Hazards, "\n  "))}
}

// checkRemovedLimits returns a hazard for each limit in force that next removes or
// renames while it has live overrides or unspent grants.
func checkRemovedLimits(ctx context.Context, db *store.Store, rules *quota.Rules, next *policy.Policy, now dbtime.Time) (hazards []string, err error) {
	for _, limit := range rules.Policy.Limits {
		if next.GetLimit(limit.Name) != nil {
			continue
		}
		overrideCount, grantCount, err := db.CountOverridesAndGrants(ctx, rules.GetSpec(limit), now)
		if err != nil {
			return nil, err
		}
		if overrideCount+grantCount > 0 {
			hazards = append(hazards, fmt.Sprintf("limit %q has %s and %s, which stop applying when it is removed or renamed",
				limit.Name, formatCount(overrideCount, "live override"), formatCount(grantCount, "unspent grant")))
		}
	}
	return hazards, nil
}

func formatCount(count int64, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", count, noun)
}
