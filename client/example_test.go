package client_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/clienttest"
)

// connectToFake replaces client.New, so that the examples run without a server.
func connectToFake(options ...client.Option) (*client.Client, *clienttest.Fake) {
	quota, fake, err := clienttest.Start(options...)
	if err != nil {
		log.Fatal(err)
	}
	return quota, fake
}

func printCalls(fake *clienttest.Fake) {
	if err := fake.Close(); err != nil {
		log.Fatal(err)
	}
	for _, call := range fake.Calls() {
		fmt.Println(call.Method, call.User, call.Usage.Tokens)
	}
}

func Example() {
	ctx := context.Background()
	quota, fake := connectToFake()
	defer printCalls(fake)

	callModel := func() error {
		r, err := quota.Reserve(ctx, client.Request{User: "alice", Estimate: client.Usage{Tokens: 1200}})
		if err != nil {
			return err // a *client.DeniedError says "Daily limit reached (50/50). Resets at midnight UTC."
		}
		// Call the model, then charge what it really used; or r.Refund(ctx).
		return r.Settle(ctx, client.Usage{Tokens: 950})
	}

	fmt.Println(callModel())
	// Output:
	// <nil>
	// Reserve alice 1200
	// Settle alice 950
}

func ExampleNew() {
	ctx, key := context.Background(), "secret"

	quota, err := client.New("127.0.0.1:7420", client.WithKey(key))
	if err != nil {
		log.Fatal(err)
	}
	defer quota.Close(ctx) // delivers the queued calls

	// Output:
}

func ExampleClient_Do() {
	ctx := context.Background()
	quota, fake := connectToFake()
	defer printCalls(fake)

	request := client.Request{User: "alice", Estimate: client.Usage{Tokens: 1200}}
	err := quota.Do(ctx, request, func(context.Context) (client.Usage, error) {
		// Call the model here.
		return client.Usage{Tokens: 950}, nil
	})

	fmt.Println(err)
	// Output:
	// <nil>
	// Reserve alice 1200
	// Settle alice 950
}

func ExampleClient_Reserve() {
	ctx := context.Background()
	quota, fake := connectToFake()
	defer fake.Close()

	callModel := func() error {
		r, err := quota.Reserve(ctx, client.Request{User: "alice", Estimate: client.Usage{Tokens: 1200}})
		if denied, ok := errors.AsType[*client.DeniedError](err); ok {
			fmt.Println(denied.Message, denied.RetryAfter)
		}
		if err != nil {
			return err
		}
		// Call the model here; if it fails, r.Refund(ctx).
		return r.Settle(ctx, client.Usage{Tokens: 950})
	}

	fmt.Println(callModel())
	fake.DenyNext(client.DeniedError{Message: "Daily limit reached (50/50).", RetryAfter: time.Hour})
	_ = callModel()
	// Output:
	// <nil>
	// Daily limit reached (50/50). 1h0m0s
}

func ExampleClient_Resume() {
	ctx := context.Background()
	quota, fake := connectToFake()
	defer printCalls(fake)

	job, err := quota.Reserve(ctx, client.Request{User: "alice", Estimate: client.Usage{Tokens: 50_000}, TTL: 24 * time.Hour})
	if err != nil {
		fmt.Println(err)
		return
	}
	// Hours later, a worker that was given job.ID:
	fmt.Println(quota.Resume(job.ID).Settle(ctx, client.Usage{Tokens: 41_000}))
	// Output:
	// <nil>
	// Reserve alice 50000
	// Settle alice 41000
}

func ExampleWithFailOpen() {
	ctx := context.Background()
	failOpen := client.WithFailOpen(client.FailOpen{
		For:   5 * time.Minute,
		Alarm: func(cause error) { log.Print("limits are off: ", cause) },
	})
	quota, fake := connectToFake(failOpen)
	defer printCalls(fake)

	fake.Down()
	for _, request := range []client.Request{{User: "visitor"}, {User: "customer", FailOpen: true}} {
		fmt.Println(request.User, quota.Do(ctx, request, func(context.Context) (client.Usage, error) {
			return client.Usage{Tokens: 950}, nil
		}))
	}
	// Unordered output:
	// visitor ration is unreachable: the fake is down
	// customer <nil>
	// Reserve visitor 0
	// Refund visitor 0
	// Record customer 950
}

func ExampleClient_ResumeText() {
	quota, fake, _ := clienttest.Start()
	defer fake.Close()
	type queuedJob struct{ Reservation string }
	runJob := func(context.Context, queuedJob) (client.Usage, error) { return client.Usage{Tokens: 950}, nil }
	handleJob := func(ctx context.Context, job queuedJob) error {
		r, err := quota.ResumeText(job.Reservation)
		if err != nil {
			return err
		}
		defer r.KeepAlive()()
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		go func() {
			if _, err := r.WaitForEnd(ctx); err == nil {
				cancel() // The job was refunded, settled by another worker, or has expired.
			}
		}()
		usage, err := runJob(ctx, job)
		if err != nil {
			return err
		}
		return r.Settle(ctx, usage) // Acknowledge the job only if this is nil.
	}

	ctx := context.Background()
	produced, _ := quota.Reserve(ctx, client.Request{User: "alice", TTL: time.Hour})
	text, _ := produced.EncodeText()
	fmt.Println(handleJob(ctx, queuedJob{text}))
	row, _ := produced.WaitForEnd(ctx)
	fmt.Println(row.GetState(), row.GetCharge().GetTokens())
	// Output:
	// <nil>
	// settled 950
}
