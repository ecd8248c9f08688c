// Package quotaspan creates the span of a call to QuotaService, for both the client and the server.
//
// A span gets only constants, numbers, reservation ids and the policy's names. It gets no user,
// label, metadata or error message, because those can contain any text of the caller's.
package quotaspan

import (
	"context"
	"uuid"

	"go.opentelemetry.io/otel/attribute"
	otelcodes "go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/genproto/googleapis/rpc/code"

	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// OutcomeKey is the attribute that says how a call ended.
const OutcomeKey = attribute.Key("ration.outcome")

const (
	methodPrefix   = "ration.v1.QuotaService/"
	reservationKey = attribute.Key("ration.reservation.id")
)

// GetMethod returns the full name of the RPC that call is a request for.
func GetMethod(call *rationv1.Call) string {
	switch call.GetRequest().(type) {
	case *rationv1.Call_Reserve:
		return methodPrefix + "Reserve"
	case *rationv1.Call_Settle:
		return methodPrefix + "Settle"
	case *rationv1.Call_Refund:
		return methodPrefix + "Refund"
	case *rationv1.Call_Extend:
		return methodPrefix + "Extend"
	case *rationv1.Call_Record:
		return methodPrefix + "Record"
	case *rationv1.Call_Abandon:
		return methodPrefix + "Abandon"
	case *rationv1.Call_GetStatus:
		return methodPrefix + "GetStatus"
	case *rationv1.Call_GetReservation:
		return methodPrefix + "GetReservation"
	default:
		return methodPrefix + "Multiplex"
	}
}

// SetRequest adds the attributes of call to span.
func SetRequest(span trace.Span, call *rationv1.Call) {
	span.SetAttributes(semconv.RPCMethod(GetMethod(call)))
	id := call.GetSettle().GetReservationId() + call.GetRefund().GetReservationId() + call.GetExtend().GetReservationId() // At most one is set.
	if parsed, err := uuid.Parse(id); err == nil {
		span.SetAttributes(reservationKey.String(parsed.String()))
	}
}

// SetResult adds the attributes of result to span. Only a fault of the service
// sets the span's status to Error, unless isClient is set: then every error does.
func SetResult(span trace.Span, result *rationv1.Result, isClient bool) {
	failure := result.GetError()
	statusCode := code.Code(failure.GetCode())
	attributes := append(make([]attribute.KeyValue, 0, 4), semconv.RPCStatusCode(statusCode.String()))
	outcome := "ok"
	denial := result.GetReserve().GetDenial()
	if denial == nil {
		denial = result.GetExtend().GetDenial()
	}
	switch {
	case failure != nil:
		outcome = "error"
		reason := failure.GetReason()
		if reason == "" {
			reason = statusCode.String()
		}
		attributes = append(attributes, semconv.ErrorTypeKey.String(reason))
		if isClient || isServiceFault(statusCode) {
			span.SetStatus(otelcodes.Error, reason)
		}
	case denial != nil:
		outcome = "denied"
		attributes = append(attributes, attribute.String("ration.denial.reason", denial.GetReason().String()), attribute.String("ration.denial.limit", denial.GetLimit()))
	case result.GetReserve() != nil, result.GetExtend() != nil:
		outcome = "granted"
	}
	if id := result.GetReserve().GetReservationId(); id != "" {
		attributes = append(attributes, reservationKey.String(id))
	}
	span.SetAttributes(append(attributes, OutcomeKey.String(outcome))...)
}

func isServiceFault(statusCode code.Code) bool {
	return statusCode == code.Code_UNAVAILABLE || statusCode == code.Code_INTERNAL ||
		statusCode == code.Code_RESOURCE_EXHAUSTED || statusCode == code.Code_DEADLINE_EXCEEDED
}

// ExtractParent returns ctx with the remote span that parent names, or ctx itself if parent is nil or invalid.
func ExtractParent(ctx context.Context, parent *rationv1.TraceContext) context.Context {
	if parent == nil {
		return ctx
	}
	return propagation.TraceContext{}.Extract(ctx, carrier{parent})
}

// EncodeParent returns the trace context of the span in ctx, or nil if ctx has none.
func EncodeParent(ctx context.Context) *rationv1.TraceContext {
	if !trace.SpanContextFromContext(ctx).IsValid() {
		return nil
	}
	parent := &rationv1.TraceContext{}
	propagation.TraceContext{}.Inject(ctx, carrier{parent})
	return parent
}

// carrier implements [propagation.TextMapCarrier] for the two keys that [propagation.TraceContext] uses.
type carrier struct{ message *rationv1.TraceContext }

func (c carrier) Keys() []string        { return propagation.TraceContext{}.Fields() }
func (c carrier) Get(key string) string { return *c.getField(key) }
func (c carrier) Set(key, value string) { *c.getField(key) = value }

func (c carrier) getField(key string) *string {
	if key == "traceparent" {
		return &c.message.Traceparent
	}
	return &c.message.Tracestate
}
