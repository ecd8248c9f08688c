package brief_test

import (
	"math/rand/v2"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/brief"
)

// newRandomStatus returns a status that differs from most others in about one metadata field.
func newRandomStatus(random *rand.Rand) *rationv1.LimitStatus {
	drawRareBit := func() int64 { return int64(random.IntN(12) / 11) }
	name := [...]string{"daily", "budget"}[drawRareBit()]
	s := &rationv1.LimitStatus{
		Name: name, Per: []string{name}, Unit: name, Window: name,
		Max: 5 + drawRareBit(), Unlimited: drawRareBit() == 1, Shadow: drawRareBit() == 1, Visible: drawRareBit() == 0,
		Used: random.Int64N(3), Reserved: random.Int64N(3), Remaining: random.Int64N(3), State: rationv1.State(random.Int32N(4)),
	}
	s.DisplayName = [...]string{"Your allowance", ""}[drawRareBit()]
	if drawRareBit() == 1 {
		s.Credits = []*rationv1.Credit{{Id: "payment", Remaining: random.Int64N(9)}}
	}
	if drawRareBit() == 0 {
		s.ResetsAt, s.ResetsIn = &timestamppb.Timestamp{Seconds: 9, Nanos: int32(drawRareBit())}, &durationpb.Duration{Seconds: 1 + drawRareBit()}
	}
	return s
}

func newRandomResult(random *rand.Rand) *rationv1.Result {
	limits := make([]*rationv1.LimitStatus, random.IntN(4))
	for i := range limits {
		limits[i] = newRandomStatus(random)
	}
	return []*rationv1.Result{
		{Response: &rationv1.Result_Reserve{Reserve: &rationv1.ReserveResponse{Limits: limits}}},
		{Response: &rationv1.Result_Settle{Settle: &rationv1.SettleResponse{Limits: limits}}},
		{Response: &rationv1.Result_Refund{Refund: &rationv1.RefundResponse{Limits: limits}}},
		{Response: &rationv1.Result_Extend{Extend: &rationv1.ExtendResponse{Limits: limits}}},
		{Response: &rationv1.Result_Record{Record: &rationv1.RecordResponse{Limits: limits}}},
		{Response: &rationv1.Result_GetStatus{GetStatus: &rationv1.GetStatusResponse{Limits: limits}}},
		{Response: &rationv1.Result_Error{Error: &rationv1.Error{}}},
	}[random.IntN(7)]
}

func TestRestoreResponseReversesShortenResponse(t *testing.T) {
	random, original := rand.New(rand.NewPCG(1, 2)), new(rationv1.MultiplexResponse)
	for range 2000 {
		original.Results = append(original.Results, newRandomResult(random))
	}
	response := proto.CloneOf(original)
	brief.ShortenResponse(response)
	if proto.Size(response) > proto.Size(original)*9/10 {
		t.Errorf("%d bytes were shortened to %d", proto.Size(original), proto.Size(response))
	}
	brief.RestoreResponse(response)
	for i, expected := range original.GetResults() {
		if actual := response.GetResults()[i]; !proto.Equal(actual, expected) {
			t.Fatalf("result %d is %v, expected %v", i, actual, expected)
		}
	}
}
