package clienttest_test

import (
	"context"
	"fmt"
	"log"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/clienttest"
)

func Example() {
	quota, fake, err := clienttest.Start() // in a test: quota, fake := clienttest.New(t)
	if err != nil {
		log.Fatal(err)
	}
	defer fake.Close()
	handler := func() error {
		return quota.Do(context.Background(), client.Request{User: "alice"}, func(context.Context) (client.Usage, error) {
			return client.Usage{Tokens: 950}, nil
		})
	}

	fake.DenyNext(client.DeniedError{Message: "No questions left today."})
	fmt.Println(handler())
	fmt.Println(handler())
	for _, call := range fake.Calls() {
		fmt.Println(call.Method, call.Denied, call.Usage.Tokens)
	}
	// Output:
	// No questions left today.
	// <nil>
	// Reserve true 0
	// Reserve false 0
	// Settle false 950
}
