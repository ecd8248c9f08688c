package grpcapi_test

import (
	"context"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	reflectionv1 "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
)

// callEveryMethod sends an empty request to each method of a service, streams included,
// and returns the codes by method.
func callEveryMethod(ctx context.Context, conn *grpc.ClientConn, service *grpc.ServiceDesc) map[string]codes.Code {
	actual := map[string]codes.Code{}
	call := func(name string) {
		stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true, ClientStreams: true}, "/"+service.ServiceName+"/"+name)
		if err == nil {
			// The status comes from RecvMsg, whatever these return.
			_, _ = stream.SendMsg(&emptypb.Empty{}), stream.CloseSend()
			err = stream.RecvMsg(&emptypb.Empty{})
		}
		actual[name] = status.Code(err)
	}
	for _, method := range service.Methods {
		call(method.MethodName)
	}
	for _, stream := range service.Streams {
		call(stream.StreamName)
	}
	return actual
}

func TestEveryMethodNeedsItsKey(t *testing.T) {
	t.Parallel()
	s := rationtest.Start(t, adminPolicy)
	admin, quota := &rationv1.AdminService_ServiceDesc, &rationv1.QuotaService_ServiceDesc
	for _, c := range []struct {
		service  *grpc.ServiceDesc
		key      string
		expected codes.Code
	}{
		{admin, rationtest.CallerKey, codes.PermissionDenied},
		{admin, "wrong", codes.Unauthenticated},
		{admin, "", codes.Unauthenticated},
		{quota, "wrong", codes.Unauthenticated},
		{quota, "backend", codes.Unauthenticated}, // a key's name is not its secret
		{quota, "", codes.Unauthenticated},
		{&reflectionv1.ServerReflection_ServiceDesc, "", codes.Unauthenticated},
		{&healthv1.Health_ServiceDesc, "", codes.OK},
	} {
		for method, actual := range callEveryMethod(t.Context(), s.Dial(0, c.key), c.service) {
			if actual != c.expected {
				t.Errorf("%s/%s with key %q: %v, expected %v", c.service.ServiceName, method, c.key, actual, c.expected)
			}
		}
	}
	// An empty Pause that was authorized would have paused every call.
	s.AssertRows("SELECT kind FROM ration.events", "policy")

	for method, actual := range callEveryMethod(t.Context(), s.Dial(0, rationtest.AdminKey), admin) {
		if actual == codes.PermissionDenied || actual == codes.Unauthenticated || actual == codes.Unimplemented || actual == codes.Internal {
			t.Errorf("%s with the admin key: %v", method, actual)
		}
	}
}

func TestReflectionDescribesServices(t *testing.T) {
	t.Parallel()
	conn := rationtest.Start(t, adminPolicy).Dial(0, rationtest.CallerKey)
	stream := requireSuccess(reflectionv1.NewServerReflectionClient(conn).ServerReflectionInfo(t.Context()))
	for _, service := range []string{"ration.v1.QuotaService", "ration.v1.AdminService"} {
		requireSuccess(0, stream.Send(&reflectionv1.ServerReflectionRequest{
			MessageRequest: &reflectionv1.ServerReflectionRequest_FileContainingSymbol{FileContainingSymbol: service},
		}))
		if response := requireSuccess(stream.Recv()); len(response.GetFileDescriptorResponse().GetFileDescriptorProto()) == 0 {
			t.Errorf("%s: got %v, expected its file descriptors", service, response)
		}
	}
}
