package client_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// Under any fault, every reservation that the server committed ends settled
// if its caller received it, and refunded if not.
func TestNothingStaysHeldUnderRandomFaults(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		var mu sync.Mutex
		state, isReceived := map[string]string{}, map[string]bool{}
		random := rand.New(rand.NewPCG(1, 1))
		f.setHandler(func(call *rationv1.Call) *rationv1.Result {
			mu.Lock()
			defer mu.Unlock()
			faultIndex := random.IntN(20)
			if faultIndex == 0 {
				return failWithCode(codes.ResourceExhausted)(call)
			}
			result := grantCall(call)
			if id := result.GetReserve().GetReservationId(); id != "" && state[id] == "" {
				state[id] = "open"
			} else if settle := call.GetSettle(); settle != nil {
				state[settle.GetReservationId()] = "settled"
			} else if refund := call.GetRefund(); refund != nil {
				state[refund.GetReservationId()] = "refunded"
			}
			switch faultIndex {
			case 1:
				return nil
			case 2:
				return failWithCode(codes.Unavailable)(call)
			}
			return result
		})

		var callers sync.WaitGroup
		for seed := range uint64(50) {
			callers.Go(func() {
				random := rand.New(rand.NewPCG(2, seed))
				for range 40 {
					ctx, cancel := context.WithTimeout(t.Context(), time.Duration(random.IntN(300))*ms)
					if r, err := quota.Reserve(ctx, aliceRequest); err == nil {
						mu.Lock()
						isReceived[r.ID] = true
						mu.Unlock()
						if err := r.SettleEstimate(ctx); err != nil && !errors.Is(err, client.ErrQueued) || r.ID != "for-"+r.RequestID {
							t.Errorf("request %s got %s, %v", r.RequestID, r.ID, err)
						}
					}
					cancel()
					time.Sleep(time.Duration(random.IntN(500)) * ms)
				}
			})
		}
		for range 4 {
			time.Sleep(time.Second)
			streams := readField(f, &f.streams)
			streams[len(streams)-1].sendResponse(&rationv1.MultiplexResponse{Drain: true})
			time.Sleep(time.Second)
			f.setNetwork(refusing)
			time.Sleep(500 * ms)
			f.setNetwork(healthy)
		}
		callers.Wait()
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		requireNoError(t, quota.Close(ctx))

		mu.Lock()
		defer mu.Unlock()
		for id, actual := range state {
			if expected := map[bool]string{true: "settled", false: "refunded"}[isReceived[id]]; actual != expected {
				t.Errorf("%s is %s, expected %s", id, actual, expected)
			}
		}
		if len(isReceived) < 500 || len(state)-len(isReceived) < 20 {
			t.Errorf("too few samples: %d reservations, of which callers received %d", len(state), len(isReceived))
		}
	})
}
