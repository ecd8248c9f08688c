package main

import (
	"bytes"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"time"

	"github.com/ration/ration/internal/policy"
	"github.com/ration/ration/internal/preflight"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/sleep"
	"github.com/ration/ration/internal/store"
)

//go:embed starter.yaml
var starterPolicy []byte

const (
	devActor = "dev"
	// Polling, unlike file notifications, detects every editor's save method, and works on
	// mounted directories.
	policyPollInterval = 150 * time.Millisecond
)

// applyInitialPolicy applies filePolicy. If that is nil, it keeps the stored policy, or
// applies starterPolicy if none is stored. It returns the policy that is then active.
func (c *devCommand) applyInitialPolicy(ctx context.Context, db *store.Store, filePolicy *policy.Policy) (*policy.Policy, error) {
	if filePolicy == nil {
		stored, err := db.GetPolicy(ctx, 0)
		if store.IsPolicyUnreadable(err) {
			return nil, fmt.Errorf("%w\nTo replace it as dev starts, give --policy", err)
		}
		if !errors.Is(err, quota.ErrNoPolicy) {
			return stored.Policy, err
		}
		if filePolicy, err = policy.Parse("starter.yaml", starterPolicy); err != nil {
			return nil, err
		}
	}
	_, err := c.applyPolicy(ctx, db, filePolicy)
	return filePolicy, err
}

func (c *devCommand) applyPolicy(ctx context.Context, db *store.Store, p *policy.Policy) (preflight.ApplyResult, error) {
	// Saving a file has no --force, so dev always forces the policy and only logs the hazards.
	applied, err := preflight.ApplyPolicy(ctx, db, p, preflight.ApplyOptions{Actor: devActor, Force: true})
	if policyErr, ok := errors.AsType[*policy.Error](err); ok {
		policyErr.File = c.Policy
	}
	return applied, err
}

func (c *devCommand) reloadPolicy(ctx context.Context, db *store.Store, text []byte, log *slog.Logger) {
	var applied preflight.ApplyResult
	p, err := policy.Parse(c.Policy, text)
	if err == nil {
		applied, err = c.applyPolicy(ctx, db, p)
	}
	switch {
	case err != nil && ctx.Err() == nil:
		log.Error("policy refused; the old one keeps serving", "error", err)
	case err == nil && !applied.IsUnchanged:
		log.Info("policy applied", "version", applied.Version, "changes", applied.Changes)
		for _, warning := range slices.Concat(applied.Hazards, applied.Warnings) {
			log.Warn("policy warning", "version", applied.Version, "warning", warning)
		}
	}
}

// fileState is a file's content and modification time. A save changes at least one.
type fileState struct {
	text    []byte
	modTime time.Time
}

func (s fileState) isEqual(other fileState) bool {
	return bytes.Equal(s.text, other.text) && s.modTime.Equal(other.modTime)
}

func readFileState(path string) (fileState, error) {
	info, err := os.Stat(path)
	if err != nil {
		return fileState{}, err
	}
	text, err := readPolicyText(path)
	return fileState{text, info.ModTime()}, err
}

// watchPolicyFile calls onSave after each save of the file at path, until ctx ends.
// A file that still holds initialText does not count as saved.
func watchPolicyFile(ctx context.Context, path string, initialText []byte, onSave func(text []byte)) {
	previous, _ := readFileState(path) // an unreadable file is polled again below
	handled := fileState{initialText, previous.modTime}
	for {
		if sleep.For(ctx, policyPollInterval); ctx.Err() != nil {
			return
		}
		// A partly written file can be a valid policy, so two consecutive reads must be equal.
		// An editor may also remove the file briefly.
		current, err := readFileState(path)
		if err == nil && current.isEqual(previous) && !current.isEqual(handled) {
			handled = current
			onSave(current.text)
		}
		previous = current
	}
}
