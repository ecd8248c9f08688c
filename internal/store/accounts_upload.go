package store

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/jackc/pgx/v5"

	"github.com/ration/ration/internal/quota"
)

// This file keeps the parts of a CSV file until it is imported. They are in the database because
// each part may reach another replica.

// AddUploadPart stores or replaces one part of an upload.
func (s *Store) AddUploadPart(ctx context.Context, uploadID string, partNumber int32, data []byte) error {
	_, err := s.pool.Exec(ctx, s.loadSQL("add_account_upload"), uploadID, partNumber, append([]byte{}, data...))
	return classifyError(err)
}

// DeleteUpload deletes every part of an upload.
func (s *Store) DeleteUpload(ctx context.Context, uploadID string) error {
	_, err := s.pool.Exec(ctx, s.ResolveNames("DELETE FROM ration.account_uploads WHERE upload_id = $1"), uploadID)
	return classifyError(err)
}

// OpenUpload returns a reader of the parts 1 to partCount, which holds one in memory at a time. It
// fails if the upload has any other number of parts, so a file is never imported in part.
func (s *Store) OpenUpload(ctx context.Context, uploadID string, partCount int32) (io.Reader, error) {
	var storedCount int32
	err := s.pool.QueryRow(ctx, s.ResolveNames("SELECT count(*) FROM ration.account_uploads WHERE upload_id = $1"), uploadID).Scan(&storedCount)
	if err != nil {
		return nil, classifyError(err)
	}
	if storedCount != partCount {
		return nil, newIncompleteUploadError(fmt.Sprintf("part_count is %d, but the upload has %d parts", partCount, storedCount))
	}
	parts := make([]io.Reader, partCount)
	for i := range parts {
		parts[i] = &lazyReader{load: func() (data []byte, err error) {
			query := s.ResolveNames("SELECT data FROM ration.account_uploads WHERE upload_id = $1 AND part_number = $2")
			if err = s.pool.QueryRow(ctx, query, uploadID, i+1).Scan(&data); errors.Is(err, pgx.ErrNoRows) {
				return nil, newIncompleteUploadError(fmt.Sprintf("the upload lacks part %d", i+1))
			}
			return data, classifyError(err)
		}}
	}
	return io.MultiReader(parts...), nil // It releases each reader after its end.
}

func newIncompleteUploadError(problem string) error {
	return &quota.Error{Code: quota.Precondition, Reason: "UPLOAD_INCOMPLETE", Message: problem + ": upload every part again, numbered from 1"}
}

// lazyReader loads its data on the first Read.
type lazyReader struct {
	load func() ([]byte, error)
	data *bytes.Reader
}

func (r *lazyReader) Read(p []byte) (int, error) {
	if r.data == nil {
		data, err := r.load()
		if err != nil {
			return 0, err
		}
		r.data = bytes.NewReader(data)
	}
	return r.data.Read(p)
}
