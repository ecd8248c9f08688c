package rationtest

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/ration/ration/client"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// NewClient returns a Go client of replica, with CallerKey and a timeout that is long enough for a
// loaded machine.
func (s *Service) NewClient(replica int, options ...client.Option) *client.Client {
	s.t.Helper()
	options = append([]client.Option{client.WithKey(CallerKey), client.WithTimeout(time.Minute)}, options...)
	quota, err := client.New(s.Replicas[replica].GetGRPCAddr(), options...)
	s.requireNoError(err)
	s.t.Cleanup(func() { _ = quota.Close(context.Background()) })
	return quota
}

// Dial connects to replica. It authenticates with key, unless key is empty.
func (s *Service) Dial(replica int, key string) *grpc.ClientConn {
	s.t.Helper()
	options := []grpc.DialOption{grpc.WithTransportCredentials(insecure.NewCredentials())}
	if key != "" {
		options = append(options, grpc.WithPerRPCCredentials(bearerToken(key)))
	}
	conn, err := grpc.NewClient(s.Replicas[replica].GetGRPCAddr(), options...)
	s.requireNoError(err)
	s.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// NewQuotaClient returns a QuotaService client of replica, with CallerKey.
func (s *Service) NewQuotaClient(replica int) rationv1.QuotaServiceClient {
	s.t.Helper()
	return rationv1.NewQuotaServiceClient(s.Dial(replica, CallerKey))
}

// NewAdminClient returns an AdminService client of replica, with AdminKey.
func (s *Service) NewAdminClient(replica int) rationv1.AdminServiceClient {
	s.t.Helper()
	return rationv1.NewAdminServiceClient(s.Dial(replica, AdminKey))
}

type bearerToken string

func (b bearerToken) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": "Bearer " + string(b)}, nil
}

func (bearerToken) RequireTransportSecurity() bool { return false }
