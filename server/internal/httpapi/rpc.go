package httpapi

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"

	"go.opentelemetry.io/otel/propagation"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/httpserver"
	"github.com/ration/ration/internal/quotaheader"
	"github.com/ration/ration/server/internal/dashboard"
	"github.com/ration/ration/server/internal/grpcapi"
)

// maxPolicyBodyBytes allows for the JSON escapes in a policy of the maximum size.
const maxPolicyBodyBytes = 3 * grpcapi.MaxMessageBytes

// RegisterService serves each RPC of a service that takes a single request. It must
// be called before [Server.Serve].
func (s *Server) RegisterService(desc *grpc.ServiceDesc, service any) {
	for _, method := range desc.Methods {
		s.addRoute(desc.ServiceName, method.MethodName, func(c *call) error {
			response, err := method.Handler(service, c.ctx, c.RecvMsg, nil)
			if err != nil {
				return err
			}
			return c.sendResponse(response.(proto.Message))
		})
	}
	for _, method := range desc.Streams {
		if !method.ClientStreams {
			s.addRoute(desc.ServiceName, method.StreamName, func(c *call) error { return method.Handler(service, c) })
		}
	}
}

var wordBoundary = regexp.MustCompile(`([a-z0-9])([A-Z])`)

// getPath returns the path of an RPC. tools/protoc-gen-openapi must derive the same one,
// which e2e/openapi checks.
func getPath(method string, isAdmin bool) string {
	path := "/v1/" + strings.TrimPrefix(method, "Get")
	if isAdmin {
		path = "/v1/admin/" + method
	}
	return strings.ToLower(wordBoundary.ReplaceAllString(path, "${1}_$2"))
}

func (s *Server) addRoute(service, method string, handler func(*call) error) {
	isAdmin := service != rationv1.QuotaService_ServiceDesc.ServiceName
	path, fullMethod := getPath(method, isAdmin), "/"+service+"/"+method
	s.mux.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) {
		startedAt, c := time.Now(), &call{w: w, r: r, isAdmin: isAdmin}
		err := s.runCall(c, fullMethod, handler)
		if err != nil {
			c.sendError(err)
		}
		// As over gRPC, quota calls are logged only for debugging, because the history records them.
		level := slog.LevelDebug
		if isAdmin && (err != nil || !dashboard.IsPolledMethod(method)) {
			level = slog.LevelInfo
		}
		if log := s.config.Log; log.Enabled(r.Context(), level) {
			log.Log(r.Context(), level, "finished call",
				"path", path, "peer", r.RemoteAddr, "code", status.Code(err).String(), "took", time.Since(startedAt))
		}
	})
}

// runCall checks the key before handler reads any of the body.
func (s *Server) runCall(c *call, fullMethod string, handler func(*call) error) (err error) {
	if c.r.Method != http.MethodPost {
		return errMethodNotAllowed
	}
	if c.ctx, err = grpcapi.Authorize(c.r.Context(), s.config.Keys, fullMethod, c.r.Header.Get("Authorization")); err != nil {
		return err
	}
	if c.r.Header["Traceparent"] != nil {
		c.ctx = propagation.TraceContext{}.Extract(c.ctx, propagation.HeaderCarrier(c.r.Header))
	}
	defer func() {
		if p := recover(); p != nil {
			err = grpcapi.HandlePanic(c.ctx, s.config.Log, p)
		}
	}()
	c.setWriteTimeout(0)
	return handler(c)
}

// call is one RPC over HTTP. It implements [grpc.ServerStream] for a streaming RPC, which
// sends each message as a line {"result": …}, and a failure as a last line {"error": …}.
type call struct {
	ctx         context.Context // has the name of the key
	w           http.ResponseWriter
	r           *http.Request
	isAdmin     bool
	isStreaming bool // a line has been sent, so the status code is 200
}

func (c *call) Context() context.Context     { return c.ctx }
func (c *call) SetHeader(metadata.MD) error  { return nil }
func (c *call) SendHeader(metadata.MD) error { return nil }
func (c *call) SetTrailer(metadata.MD)       {}

// SendMsg sends one response of a stream, as a gRPC client would decode it. A handler may
// supply fields that are already encoded, which protojson would omit.
func (c *call) SendMsg(response any) error {
	message := response.(proto.Message)
	decoded := message.ProtoReflect().New().Interface()
	encoded, err := proto.Marshal(message)
	if err = cmp.Or(err, proto.Unmarshal(encoded, decoded)); err != nil {
		return err
	}
	return c.sendLine("result", decoded)
}

// RecvMsg decodes the body into request, and checks that the key may send it.
func (c *call) RecvMsg(request any) error {
	if err := c.decodeBody(request); err != nil {
		return err
	}
	return grpcapi.AuthorizeRequest(c.ctx, request)
}

// decodeBody reads an empty body as an empty request.
func (c *call) decodeBody(request any) error {
	maxBytes := int64(grpcapi.MaxMessageBytes)
	if _, hasPolicy := request.(interface{ GetYaml() string }); hasPolicy {
		maxBytes = maxPolicyBodyBytes
	}
	if c.r.ContentLength > maxBytes {
		return errBodyTooLarge
	}
	body, err := io.ReadAll(http.MaxBytesReader(c.w, c.r.Body, maxBytes))
	if _, isTooLarge := errors.AsType[*http.MaxBytesError](err); isTooLarge {
		return errBodyTooLarge
	} else if err != nil {
		return errBodyIncomplete
	}
	if body = bytes.TrimSpace(bytes.TrimPrefix(body, []byte("\uFEFF"))); len(body) == 0 {
		return nil
	}
	message := request.(proto.Message)
	if err := protojson.Unmarshal(body, message); err != nil {
		return newInvalidJSONError(message, err)
	}
	return checkNullResponse(message, body)
}

// checkNullResponse rejects a usage that has nothing but null for a provider's response. Proto
// JSON reads null as absent, so the call would be charged as if it had used nothing.
func checkNullResponse(request proto.Message, body []byte) error {
	r, hasUsage := request.(interface{ GetUsage() *rationv1.Usage })
	if !hasUsage || r.GetUsage() == nil || !bytes.Contains(body, []byte("null")) || proto.Size(r.GetUsage()) > 0 {
		return nil
	}
	var members struct{ Usage map[protoreflect.Name]any }
	_ = json.Unmarshal(body, &members) // protojson has accepted the body.
	responseFields := r.GetUsage().ProtoReflect().Descriptor().Oneofs().ByName("response").Fields()
	for name := range members.Usage {
		if responseFields.ByName(name) != nil {
			return grpcapi.NewError(codes.InvalidArgument, "INVALID_FIELD", fmt.Sprintf("usage.%s is null: send the provider's response, or omit the field", name))
		}
	}
	return nil
}

// sendResponse answers a unary RPC. A response of QuotaService gets the x-quota headers,
// and a denial gets an error status code.
func (c *call) sendResponse(response proto.Message) error {
	body, err := marshalJSON(response)
	if err != nil {
		return err
	}
	code := http.StatusOK
	var denial *rationv1.Denial
	if r, ok := response.(interface{ GetDenial() *rationv1.Denial }); ok && r.GetDenial() != nil {
		denial = r.GetDenial()
		code = quotaheader.GetStatusCode(denial)
	}
	if r, ok := response.(interface {
		GetLimits() []*rationv1.LimitStatus
	}); ok && !c.isAdmin {
		quotaheader.SetHeaders(c.w.Header(), r.GetLimits(), denial)
	}
	c.setWriteTimeout(httpserver.WriteTimeout)
	writeJSON(c.w, code, append(body, '\n'))
	return nil
}

func (c *call) sendError(err error) {
	if c.isStreaming {
		_ = c.sendLine("error", status.Convert(err).Proto()) // It fails only if the client has disconnected.
		return
	}
	c.setWriteTimeout(httpserver.WriteTimeout)
	writeError(c.w, err)
}

func (c *call) sendLine(key string, message proto.Message) error {
	body, err := marshalJSON(message)
	if err != nil {
		return err
	}
	if !c.isStreaming {
		c.isStreaming = true
		setContentType(c.w, "application/x-ndjson")
	}
	c.setWriteTimeout(httpserver.WriteTimeout)
	defer c.setWriteTimeout(0)
	if _, err := fmt.Fprintf(c.w, "{%q:%s}\n", key, []byte(body)); err != nil {
		return err
	}
	return http.NewResponseController(c.w).Flush()
}

// setWriteTimeout sets how long from now the client has to read the response. Zero removes
// the deadline while the handler runs, because an RPC of AdminService may take any time.
func (c *call) setWriteTimeout(timeout time.Duration) {
	if !c.isAdmin {
		return // The server's write timeout bounds a quota call, without the cost of changing the deadline.
	}
	var deadline time.Time
	if timeout > 0 {
		deadline = time.Now().Add(timeout)
	}
	_ = http.NewResponseController(c.w).SetWriteDeadline(deadline) // It fails only if the client has disconnected.
}

// marshalJSON encodes message without whitespace, which protojson varies between builds.
func marshalJSON(message proto.Message) (body jsontext.Value, err error) {
	if body, err = (protojson.MarshalOptions{UseProtoNames: true, EmitUnpopulated: true}).Marshal(message); err == nil {
		err = body.Compact()
	}
	return body, err
}

func writeJSON(w http.ResponseWriter, code int, body []byte) {
	setContentType(w, "application/json")
	w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	w.WriteHeader(code)
	_, _ = w.Write(body) // It fails only if the client has disconnected.
}

func setContentType(w http.ResponseWriter, contentType string) {
	w.Header().Set("Content-Type", contentType)
	w.Header().Set("X-Content-Type-Options", "nosniff")
}
