package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"uuid"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// The bounds of UploadAccounts.
const (
	uploadPartBytes    = 512 << 10
	maxUploadPartCount = 1024
)

type accountImportCommand struct {
	File string `arg:"" help:"A CSV file, or - for standard input."`
	accountChangeFlags
	serverFlags
}

func (*accountImportCommand) Help() string {
	return "The header names the columns: account, and any of plan, seats, billing_anchor, timezone and max.LIMIT. " +
		`An empty cell leaves its setting as it is, and "clear" clears it. It is safe to interrupt, and to run again.`
}

func (c *accountImportCommand) Run(ctx context.Context, out *console) error {
	file := os.Stdin
	if c.File != "-" {
		var err error
		if file, err = os.Open(c.File); err != nil {
			return err
		}
		defer file.Close()
	}
	request := &rationv1.ImportAccountsRequest{Filename: filepath.Base(file.Name()), Reason: c.Reason, DryRun: c.DryRun}
	if err := c.attachFile(ctx, out, file, request); err != nil {
		return err
	}
	stream, err := c.newAdminClient().ImportAccounts(ctx, request)
	if err != nil {
		return err
	}
	return receiveStream(&c.serverFlags, out, stream, func(message *rationv1.ImportAccountsResponse) {
		s := message.GetSummary()
		out.printValue(s, func() {
			out.printLinef("%s %s: %d created, %d updated, %d unchanged.", c.chooseVerb("Imported", "Would import"),
				formatCount(s.GetCreated()+s.GetUpdated()+s.GetUnchanged(), "account"), s.GetCreated(), s.GetUpdated(), s.GetUnchanged())
		})
	})
}

// attachFile puts a small file in request. It uploads a larger one in parts, and names the upload in request.
func (c *accountImportCommand) attachFile(ctx context.Context, out *console, file *os.File, request *rationv1.ImportAccountsRequest) error {
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if info.Size() > maxUploadPartCount*uploadPartBytes {
		return fmt.Errorf("%s is larger than %d MiB: split it into several imports", c.File, maxUploadPartCount*uploadPartBytes>>20)
	}
	line := newProgressLine(out.stderr)
	defer line.eraseProgress()
	uploadID := uuid.NewV4().String()
	for parts := bufio.NewReaderSize(file, uploadPartBytes); ; {
		data, err := parts.Peek(uploadPartBytes)
		isLast := errors.Is(err, io.EOF)
		switch {
		case err != nil && !isLast:
			return err
		case isLast && request.GetPartCount() == 0:
			request.Csv = data
			return nil
		case len(data) == 0:
			return nil
		}
		request.UploadId, request.PartCount = uploadID, request.GetPartCount()+1
		line.drawProgress(&rationv1.Progress{Stage: "uploading parts", Done: int64(request.GetPartCount()), Total: info.Size()/uploadPartBytes + 1})
		_, err = c.newAdminClient().UploadAccounts(ctx, &rationv1.UploadAccountsRequest{UploadId: uploadID, PartNumber: request.GetPartCount(), Data: data})
		if err != nil {
			return err
		}
		_, _ = parts.Discard(len(data)) // The bytes are buffered.
	}
}
