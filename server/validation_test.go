package server_test

import (
	"bytes"
	"math"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

// These tests cover invalid requests.

func TestInvalidRequestErrorNamesTheField(t *testing.T) {
	s := newScenario(t, buildDailyPolicy("tokens", "100"))
	s.assertReserveFails(alice.withTokens(-1), codes.InvalidArgument, "estimate.tokens")
	s.assertReserveFails(alice.withTokens(math.MaxInt64), codes.InvalidArgument, "estimate.tokens")
	s.assertReserveFails(newRequest("ali\x00ce").withTokens(1), codes.InvalidArgument, "user")
	s.assertReserveFails(newRequest(strings.Repeat("a", 1<<20)).withTokens(1), codes.InvalidArgument, "user")
	s.assertReserveFails(alice, codes.InvalidArgument, "estimate is required")
	s.AssertRows("SELECT count(*) FROM ration.usage", "0")
}

func TestInvalidCallNamesItsFieldAndFailsNoOther(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, buildDailyPolicy("tokens", "1000")+"\nprices: {expensive: {input: 1000, output: 1000}}")
	type request = rationv1.ReserveRequest
	newCallWith := func(change func(*request)) *rationv1.Call {
		r := &request{User: "alice", Estimate: &rationv1.Usage{Tokens: 1}, Labels: map[string]string{}}
		change(r)
		return newReserveCall(r)
	}
	long := strings.Repeat("é", 129)
	invalidCalls := []struct {
		field string
		call  *rationv1.Call
	}{
		{"user is empty", newCallWith(func(r *request) { r.User = "" })},
		{"user contains a NUL", newCallWith(func(r *request) { r.User = "a\x00" })},
		{"user has 258 bytes", newCallWith(func(r *request) { r.User = long })},
		{"user has 1000000 bytes", newCallWith(func(r *request) { r.User = strings.Repeat("a", 1e6) })},
		{"request_id", newCallWith(func(r *request) { r.RequestId = long })},
		{"parent_id", newCallWith(func(r *request) { r.ParentId = long })},
		{`labels["plan"]`, newCallWith(func(r *request) { r.Labels["plan"] = "\x00" })},
		{"labels has a name", newCallWith(func(r *request) { r.Labels[""] = "x" })},
		{"labels has 17", newCallWith(func(r *request) {
			for i := range 17 {
				r.Labels[strconv.Itoa(i)] = "x"
			}
		})},
		{"estimate.tokens", newCallWith(func(r *request) { r.Estimate.Tokens = -1 })},
		{"estimate.tokens", newCallWith(func(r *request) { r.Estimate.Tokens = math.MaxInt64 })},
		{"estimate.output_tokens", newCallWith(func(r *request) { r.Estimate = &rationv1.Usage{OutputTokens: 1e12 + 1} })},
		{"estimate adds up", newCallWith(func(r *request) { r.Estimate = &rationv1.Usage{InputTokens: 1e12, OutputTokens: 1} })},
		{"estimate has both", newCallWith(func(r *request) { r.Estimate.InputTokens = 1 })},
		{"estimate.cost_nanousd", newCallWith(func(r *request) { r.Estimate.CostNanousd = new(int64(1e15 + 1)) })},
		{"estimate costs more", newCallWith(func(r *request) { r.Estimate.Tokens, r.Labels["model"] = 1e12, "expensive" })},
		{"estimate is required", newCallWith(func(r *request) { r.Estimate = nil })},
		{"ttl", newCallWith(func(r *request) { r.Ttl = durationpb.New(0) })},
		{"ttl", newCallWith(func(r *request) { r.Ttl = durationpb.New(-time.Hour) })},
		{"ttl", newCallWith(func(r *request) { r.Ttl = &durationpb.Duration{Seconds: math.MaxInt64} })},
		{"wait", newCallWith(func(r *request) { r.Wait = durationpb.New(time.Hour) })},
		{"reservation_id", newSettleCall("", nil)},
		{"usage is required", newRecordCall(&rationv1.RecordRequest{User: "alice"})},
		{"occurred_at is in the future", newRecordCall(&rationv1.RecordRequest{
			User: "alice", Usage: &rationv1.Usage{}, OccurredAt: timestamppb.New(rationtest.StartTime.Add(time.Second)),
		})},
		{"occurred_at", newRecordCall(&rationv1.RecordRequest{User: "alice", Usage: &rationv1.Usage{}, OccurredAt: &timestamppb.Timestamp{}})},
		{"request is missing", &rationv1.Call{}},
	}
	var calls []*rationv1.Call
	for _, b := range invalidCalls {
		calls = append(calls, b.call, newCallWith(func(*request) {}))
	}
	results := newBatchStream(t, s, 0).sendBatch(calls...)
	for i, b := range invalidCalls {
		e := results[2*i].GetError()
		if codes.Code(e.GetCode()) != codes.InvalidArgument || !strings.HasPrefix(e.GetMessage(), b.field) || e.GetReason() == "" {
			t.Errorf("got %[2]v, expected INVALID_ARGUMENT with a reason and the prefix %[1]q", b.field, results[2*i])
		}
		if !results[2*i+1].GetReserve().GetGranted() {
			t.Errorf("the call after %q: got %v", b.field, results[2*i+1])
		}
	}
	s.AssertRows("SELECT used, reserved FROM ration.usage", "0|"+strconv.Itoa(len(invalidCalls)))
}

// marshalWithInvalidUTF8 encodes message, and replaces each "~" with a byte that is not valid
// UTF-8.
func marshalWithInvalidUTF8(t testing.TB, message proto.Message) []byte {
	t.Helper()
	wire, err := proto.Marshal(message)
	if err != nil {
		t.Fatal(err)
	}
	return bytes.ReplaceAll(wire, []byte("~"), []byte{0xff})
}

// newRawMessage returns a message whose encoding is exactly wire.
func newRawMessage(wire []byte) proto.Message {
	message := new(emptypb.Empty)
	message.ProtoReflect().SetUnknown(wire)
	return message
}

func TestUndecodableRequestNamesItsCause(t *testing.T) {
	s := newScenario(t, dailyAndBudgetPolicy)
	conn := s.Dial(0, rationtest.AdminKey)
	const reserve = rationv1.QuotaService_Reserve_FullMethodName
	for _, c := range []struct {
		method    string
		request   proto.Message
		code      codes.Code
		substring string
	}{
		{reserve, newTenTokenReserve("al~ce", ""), codes.InvalidArgument, "user is not valid UTF-8"},
		{reserve, &rationv1.ReserveRequest{User: "a", Labels: map[string]string{"plan": "~"}}, codes.InvalidArgument, `labels["plan"] is not valid UTF-8`},
		{reserve, newTenTokenReserve(strings.Repeat("a", 2<<20), ""), codes.ResourceExhausted, "larger than max"},
		{rationv1.AdminService_Pause_FullMethodName, &rationv1.PauseRequest{Selector: &rationv1.Selector{User: "~"}}, codes.InvalidArgument, "UTF-8"},
		{rationv1.AdminService_ApplyPolicy_FullMethodName, &rationv1.ApplyPolicyRequest{Yaml: "limits: {} # ~"}, codes.InvalidArgument, "UTF-8"},
		{rationv1.AdminService_Explain_FullMethodName, &rationv1.ExplainRequest{User: "~"}, codes.InvalidArgument, "UTF-8"},
		{rationv1.AdminService_Top_FullMethodName, &rationv1.TopRequest{By: "~"}, codes.InvalidArgument, "UTF-8"},
	} {
		err := conn.Invoke(t.Context(), c.method, newRawMessage(marshalWithInvalidUTF8(t, c.request)), new(emptypb.Empty))
		if status.Code(err) != c.code || !strings.Contains(err.Error(), c.substring) {
			t.Errorf("%s: got %v, expected %v with %q", c.method, err, c.code, c.substring)
		}
	}
}

// FuzzCall sends an arbitrary call in a batch with a valid one. The valid call must be granted. If
// the other fails, its code must be a client error, not a server error.
func FuzzCall(f *testing.F) {
	s := rationtest.Start(f, `
limits:
  tokens: {per: [user, team], unit: tokens, window: rolling 1h, max: unlimited}
  money: {when: {model: "*"}, unit: usd, window: day, max: 5}
  rate: {per: user, when: {team: "*"}, unit: tokens, window: refill 1s, max: 100}
prices: {large: {input: 3, output: 15}}`)
	quota := s.NewQuotaClient(0)
	held, err := quota.Reserve(f.Context(), newTenTokenReserve("alice", "held"))
	if err != nil {
		f.Fatal(err)
	}
	id, usage := held.GetReservationId(), &rationv1.Usage{InputTokens: 5, OutputTokens: 1e12 - 5, CostNanousd: new(int64(7))}
	labels := map[string]string{"model": "large", "team": `"é\`}
	for _, call := range []*rationv1.Call{
		newReserveCall(&rationv1.ReserveRequest{User: "alice", Labels: labels, Estimate: usage, ParentId: id, Ttl: durationpb.New(time.Hour)}),
		newReserveCall(&rationv1.ReserveRequest{User: "alice", Labels: map[string]string{"~": "~"}, Estimate: usage}),
		newReserveCall(newTenTokenReserve("al~ce", "~")),
		newExtendCall(&rationv1.ExtendRequest{ReservationId: id, Estimate: usage, Ttl: durationpb.New(time.Hour)}),
		newRecordCall(&rationv1.RecordRequest{User: "bob", Labels: labels, Usage: usage, OccurredAt: timestamppb.New(time.Unix(1, 0))}),
		newStatusCall("bob", labels),
		newSettleCall(id, usage),
		newRefundCall("~"),
	} {
		f.Add(marshalWithInvalidUTF8(f, call))
	}

	f.Fuzz(func(t *testing.T, call []byte) {
		if !isWellFormed(call) {
			t.Skip("not protobuf")
		}
		results, err := sendWithValidCall(t, quota, call)
		if err != nil {
			t.Fatal(err)
		}
		if !results[0].GetReserve().GetGranted() {
			t.Errorf("the valid call got %v, expected a grant", results[0])
		}
		switch e := results[1].GetError(); codes.Code(e.GetCode()) {
		case codes.OK:
		case codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.FailedPrecondition, codes.DeadlineExceeded:
			if e.GetReason() == "" || e.GetMessage() == "" {
				t.Errorf("the error %v lacks a reason or a message", e)
			}
		default:
			t.Errorf("got %v, expected success or a client error", e)
		}
	})
}

// isWellFormed reports whether call decodes as a Call if UTF-8 is not validated. It decodes it as
// proto2, which has no such validation.
func isWellFormed(call []byte) bool {
	return proto.Unmarshal(call, dynamicpb.NewMessage(getProto2CallDescriptor())) == nil
}

var getProto2CallDescriptor = sync.OnceValue(func() protoreflect.MessageDescriptor {
	file := protodesc.ToFileDescriptorProto(rationv1.File_ration_v1_quota_proto)
	file.Syntax = nil
	for _, message := range file.GetMessageType() {
		for _, field := range message.GetField() {
			field.Proto3Optional = nil
		}
	}
	unchecked, err := protodesc.NewFile(file, protoregistry.GlobalFiles)
	if err != nil {
		panic(err)
	}
	return unchecked.Messages().ByName("Call")
})

func sendWithValidCall(t *testing.T, quota rationv1.QuotaServiceClient, call []byte) (results [2]*rationv1.Result, err error) {
	// The last value of a protobuf field wins, so this sets the call's id and bounds its wait.
	call = append(bytes.Clone(call), marshalWithInvalidUTF8(t, &rationv1.Call{Id: 1, TimeoutMs: 2000})...)
	wire := marshalWithInvalidUTF8(t, &rationv1.MultiplexRequest{Calls: []*rationv1.Call{newReserveCall(newTenTokenReserve("good", ""))}})
	wire = protowire.AppendBytes(protowire.AppendTag(wire, 1, protowire.BytesType), call)

	var stream grpc.BidiStreamingClient[rationv1.MultiplexRequest, rationv1.MultiplexResponse]
	if stream, err = quota.Multiplex(t.Context()); err == nil {
		err = stream.SendMsg(newRawMessage(wire))
	}
	for pendingCount := len(results); pendingCount > 0 && err == nil; {
		var response *rationv1.MultiplexResponse
		response, err = stream.Recv()
		for _, result := range response.GetResults() {
			results[result.GetId()] = result
			pendingCount--
		}
	}
	return results, err
}
