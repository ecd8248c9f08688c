package quotagrpc_test

import (
	"context"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	"google.golang.org/grpc"

	"github.com/ration/ration/client"
	"github.com/ration/ration/client/quotagrpc"
)

type userKey struct{}

func authenticate(ctx context.Context) (context.Context, error) {
	user, err := auth.AuthFromMD(ctx, "bearer") // Verify the token here.
	return context.WithValue(ctx, userKey{}, user), err
}

func identify(ctx context.Context, fullMethod string, _ any) (client.Request, error) {
	user, _ := ctx.Value(userKey{}).(string)
	return client.Request{User: user, Labels: map[string]string{"feature": fullMethod}}, nil
}

func Example() {
	var quota *client.Client // from client.New
	server := grpc.NewServer(
		grpc.ChainUnaryInterceptor(auth.UnaryServerInterceptor(authenticate), quotagrpc.UnaryServerInterceptor(quota, identify)),
		grpc.ChainStreamInterceptor(auth.StreamServerInterceptor(authenticate), quotagrpc.StreamServerInterceptor(quota, identify)),
	)
	defer server.Stop() // Register the services and call Serve.
}
