package grpcapi

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/account"
	"github.com/ration/ration/internal/accountcsv"
	"github.com/ration/ration/internal/quota"
	"github.com/ration/ration/internal/store"
)

// This file has the RPCs that import a CSV file of accounts.

const (
	maxUploadPartBytes  = 512 << 10
	maxUploadPartCount  = 1024
	deleteUploadTimeout = 10 * time.Second
)

func (a *Admin) UploadAccounts(ctx context.Context, r *rationv1.UploadAccountsRequest) (*rationv1.UploadAccountsResponse, error) {
	err := cmp.Or(quota.CheckText("upload_id", r.GetUploadId(), true), checkUploadPart("part_number", r.GetPartNumber()))
	if err == nil && len(r.GetData()) > maxUploadPartBytes {
		err = quota.NewInvalidFieldError("data", fmt.Sprintf("has %d bytes: send parts of at most %d", len(r.GetData()), maxUploadPartBytes))
	}
	if err == nil {
		err = a.store.AddUploadPart(ctx, r.GetUploadId(), r.GetPartNumber(), r.GetData())
	}
	if err != nil {
		return nil, toStatus(err)
	}
	return &rationv1.UploadAccountsResponse{}, nil
}

func checkUploadPart(field string, number int32) error {
	if number < 1 || number > maxUploadPartCount {
		return quota.NewInvalidFieldError(field, fmt.Sprintf("is %d: give 1 to %d, and split a larger file into several imports", number, maxUploadPartCount))
	}
	return nil
}

func (a *Admin) ImportAccounts(r *rationv1.ImportAccountsRequest, stream rationv1.AdminService_ImportAccountsServer) error {
	counts, err := a.importAccounts(stream.Context(), r, func(stage string, done, total int64) error {
		progress := &rationv1.Progress{Stage: stage, Done: done, Total: total}
		return stream.Send(&rationv1.ImportAccountsResponse{Event: &rationv1.ImportAccountsResponse_Progress{Progress: progress}})
	})
	if invalid, ok := errors.AsType[*accountcsv.Error](err); ok {
		err = &quota.Error{Code: quota.Invalid, Reason: "INVALID_CSV", Message: fmt.Sprintf(
			"no account was changed: %s, %v", cmp.Or(r.GetFilename(), "csv"), invalid)}
	}
	if err != nil {
		return toStreamStatus(stream, err)
	}
	summary := &rationv1.ImportAccountsSummary{Created: counts.Created, Updated: counts.Updated, Unchanged: counts.Unchanged}
	return stream.Send(&rationv1.ImportAccountsResponse{Event: &rationv1.ImportAccountsResponse_Summary{Summary: summary}})
}

func (a *Admin) importAccounts(
	ctx context.Context, r *rationv1.ImportAccountsRequest, sendProgress func(stage string, done, total int64) error,
) (counts store.ImportCounts, err error) {
	change, err := a.beginAccountChange(ctx, r, "")
	if err = cmp.Or(quota.CheckText("filename", r.GetFilename(), false), quota.CheckText("upload_id", r.GetUploadId(), false), err); err != nil {
		return counts, err
	}
	if change.Filename = cmp.Or(r.GetFilename(), "csv"); change.Rules.Policy.Account == "" {
		return counts, errNoAccountLabel
	}
	source, err := a.openAccountsFile(ctx, r)
	if err != nil {
		return counts, err
	}
	if r.GetUploadId() != "" && !r.GetDryRun() {
		defer func() {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), deleteUploadTimeout)
			defer cancel()
			_ = a.store.DeleteUpload(ctx, r.GetUploadId()) // A later upload deletes what is left.
		}()
	}
	file, err := accountcsv.Read(source, change.Rules.Policy, func(rowCount int64) error { return sendProgress("checking rows", rowCount, 0) })
	if err != nil {
		return counts, err
	}
	defer file.Close()
	var doneCount int64
	return a.store.ImportAccounts(ctx, func(writeBatch func([]account.Update) error) error {
		return file.ReadBatches(func(updates []account.Update) error {
			if err := writeBatch(updates); err != nil {
				return err
			}
			// A file of one batch sends no progress, so over HTTP its errors keep their status.
			if doneCount += int64(len(updates)); doneCount == file.CountRows() {
				return nil
			}
			return sendProgress("setting accounts", doneCount, file.CountRows())
		})
	}, change)
}

func (a *Admin) openAccountsFile(ctx context.Context, r *rationv1.ImportAccountsRequest) (io.Reader, error) {
	if r.GetUploadId() == "" {
		return bytes.NewReader(r.GetCsv()), nil
	}
	if len(r.GetCsv()) > 0 {
		return nil, quota.NewInvalidFieldError("csv", "conflicts with upload_id: send one of them")
	}
	if err := checkUploadPart("part_count", r.GetPartCount()); err != nil {
		return nil, err
	}
	return a.store.OpenUpload(ctx, r.GetUploadId(), r.GetPartCount())
}
