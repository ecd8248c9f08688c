package store

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/ration/ration/internal/pgpipeline"
)

// After one of these errors, a batch has written nothing. After any other error, its
// outcome is unknown.
var (
	// ErrConflict means that a counter changed between the read and the write.
	ErrConflict = errors.New("conflict")
	// ErrOutOfDate means that the estimated time or the cached revision of the rules was wrong.
	ErrOutOfDate = errors.New("out of date")
	// ErrDuplicate means that the history has an event that the batch did not read, or lacks one that it did.
	ErrDuplicate = errors.New("duplicate")
	// ErrLocked means that a row stayed locked for longer than a batch may wait.
	ErrLocked = errors.New("locked")
	// ErrInvalidData means that Postgres rejects a value of one of the calls, or that a row cannot be decoded.
	ErrInvalidData = errors.New("rejected data")
)

// classifyError wraps err in the matching error above, if there is one.
// The codes are in https://www.postgresql.org/docs/15/errcodes-appendix.html.
func classifyError(err error) error {
	if errors.Is(err, pgpipeline.ErrPanicked) {
		return fmt.Errorf("%w: %w", ErrInvalidData, err)
	}
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	if !ok {
		return err
	}
	var class error
	switch code := pgErr.Code; {
	case code == "23505": // unique_violation
		class = ErrDuplicate
	case code == "40001", code == "40P01": // serialization_failure, deadlock_detected
		class = ErrConflict
	case code == "23514", code == "22003": // check_violation, numeric_value_out_of_range
		// A counter that would go negative or overflow was changed by someone else,
		// unless it was read under lock.
		return fmt.Errorf("%w or %w: %w", ErrConflict, ErrInvalidData, err)
	case code == "55P03": // lock_not_available
		class = ErrLocked
	case strings.HasPrefix(code, "22"), strings.HasPrefix(code, "54"): // data_exception, program_limit_exceeded
		class = ErrInvalidData
	default:
		return WrapSchemaNewer(err)
	}
	return fmt.Errorf("%w: %w", class, err)
}

// IsOutage reports whether err means that Postgres cannot be reached or cannot take
// writes. Any other error is a fault that waiting does not fix, such as a missing
// privilege, and must not make a fail-open client skip its limits.
func IsOutage(err error) bool {
	if _, ok := errors.AsType[*pgconn.ConnectError](err); ok {
		return true
	}
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		// A FATAL error ends the session. PgBouncer sends no unlocalized severity.
		severity := cmp.Or(pgErr.SeverityUnlocalized, pgErr.Severity)
		return severity == "FATAL" || severity == "PANIC" || slices.ContainsFunc(outageCodes, func(prefix string) bool {
			return strings.HasPrefix(pgErr.Code, prefix)
		})
	}
	_, isNetworkError := errors.AsType[net.Error](err) // includes context.DeadlineExceeded
	return isNetworkError || slices.ContainsFunc(outageErrors, func(target error) bool { return errors.Is(err, target) })
}

var (
	outageCodes = []string{
		"08",    // connection_exception
		"25006", // read_only_sql_transaction: the server is now a standby
		"40003", // statement_completion_unknown
		"53",    // insufficient_resources
		"57",    // operator_intervention
		"58",    // system_error
	}
	outageErrors = []error{io.EOF, io.ErrUnexpectedEOF, net.ErrClosed, pgconn.ErrConnClosed, pgpipeline.ErrNotReplicated, ErrServerChanged}
)

// IsDiskFull reports whether err is Postgres's disk_full.
func IsDiskFull(err error) bool { return hasSQLState(err, "53100") }

// ErrSchemaNewer means that a later release has migrated the schema. This program can
// write nothing more to it, and retrying does not help.
var ErrSchemaNewer = errors.New("the schema is newer than this program: run the release of Ration that migrated it")

// sqlStateSchemaNewer is raised by retired functions; see sql/retire_functions.sql.
const sqlStateSchemaNewer = "RA100"

// WrapSchemaNewer wraps err in [ErrSchemaNewer] if a retired SQL function raised it.
// It returns any other error unchanged.
func WrapSchemaNewer(err error) error {
	if hasSQLState(err, sqlStateSchemaNewer) && !errors.Is(err, ErrSchemaNewer) {
		return fmt.Errorf("%w: %w", ErrSchemaNewer, err)
	}
	return err
}

func hasSQLState(err error, codes ...string) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && slices.Contains(codes, pgErr.Code)
}
