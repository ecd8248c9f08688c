package httpapi

import (
	"errors"
	"fmt"
	"net/http"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/ration/ration/internal/httpserver"
	"github.com/ration/ration/server/internal/grpcapi"
)

var (
	errNoSuchCall       = grpcapi.NewError(codes.NotFound, "NO_SUCH_CALL", "the path matches no RPC: /openapi.json lists the paths")
	errMethodNotAllowed = grpcapi.NewError(codes.Unimplemented, "METHOD_NOT_ALLOWED", "the method must be POST, with the request as a JSON body")
	errBodyTooLarge     = grpcapi.NewError(codes.InvalidArgument, "BODY_TOO_LARGE", "the body is too large: a message or a policy is at most 1 MiB; of a larger response of a provider, send only the model, tier and usage members")
	errBodyIncomplete   = grpcapi.NewError(codes.InvalidArgument, "BODY_INCOMPLETE", "the body was truncated, or took over "+httpserver.ReadTimeout.String()+" to arrive: send it again")
)

// newInvalidJSONError quotes only the first 200 characters of err, which can contain the whole body.
func newInvalidJSONError(request proto.Message, err error) error {
	cause := strings.ToValidUTF8(strings.TrimSpace(strings.TrimPrefix(err.Error(), "proto:")), "\uFFFD")
	name := request.ProtoReflect().Descriptor().Name()
	return grpcapi.NewError(codes.InvalidArgument, "INVALID_JSON", fmt.Sprintf("the body is not a %s in JSON: %.200s", name, cause))
}

// httpStatuses is the mapping that google/rpc/code.proto specifies.
var httpStatuses = map[codes.Code]int{
	codes.Canceled:           499,
	codes.InvalidArgument:    http.StatusBadRequest,
	codes.FailedPrecondition: http.StatusBadRequest,
	codes.OutOfRange:         http.StatusBadRequest,
	codes.Unauthenticated:    http.StatusUnauthorized,
	codes.PermissionDenied:   http.StatusForbidden,
	codes.NotFound:           http.StatusNotFound,
	codes.AlreadyExists:      http.StatusConflict,
	codes.Aborted:            http.StatusConflict,
	codes.ResourceExhausted:  http.StatusTooManyRequests,
	codes.Unimplemented:      http.StatusNotImplemented,
	codes.Unavailable:        http.StatusServiceUnavailable,
	codes.DeadlineExceeded:   http.StatusGatewayTimeout,
}

// writeError sends err as a google.rpc.Status.
func writeError(w http.ResponseWriter, err error) {
	st := status.Convert(err)
	code, isMapped := httpStatuses[st.Code()]
	switch {
	case errors.Is(err, errBodyTooLarge):
		code = http.StatusRequestEntityTooLarge
	case errors.Is(err, errMethodNotAllowed):
		code = http.StatusMethodNotAllowed
		w.Header().Set("Allow", http.MethodPost)
	case code == http.StatusUnauthorized:
		w.Header().Set("WWW-Authenticate", "Bearer")
	case !isMapped:
		code = http.StatusInternalServerError
	}
	message := st.Proto()
	message.Message = strings.ToValidUTF8(message.GetMessage(), "\uFFFD")
	body, _ := marshalJSON(message) // It cannot fail: the text is UTF-8, and the types of the details are registered.
	writeJSON(w, code, append(body, '\n'))
}
