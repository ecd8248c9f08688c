package grpcapi_test

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	rationv1 "github.com/ration/ration/gen/ration/v1"
	"github.com/ration/ration/internal/testing/rationtest"
	"github.com/ration/ration/server/internal/grpcapi"
)

func listMethodNames(service *grpc.ServiceDesc) (names []string) {
	for _, method := range service.Methods {
		names = append(names, method.MethodName)
	}
	for _, stream := range service.Streams {
		names = append(names, stream.StreamName)
	}
	return names
}

func TestEveryMethodHasAPermission(t *testing.T) {
	for _, service := range []*grpc.ServiceDesc{&rationv1.QuotaService_ServiceDesc, &rationv1.AdminService_ServiceDesc} {
		for _, name := range listMethodNames(service) {
			if !grpcapi.HasPermission("/" + service.ServiceName + "/" + name) {
				t.Errorf("%s/%s is not in the table of permissions in authorize.go", service.ServiceName, name)
			}
		}
	}
}

const accountPolicy = `account: org
limits:
  included: {per: org, unit: tokens, window: billing month, plans: {free: 1000, pro: 5000}, max: 100, per_seat: true}
  member: {per: [org, user], unit: tokens, window: billing month, max: unlimited}
`

// changeRequest is a valid request that would change something.
type changeRequest struct {
	method       string
	request      proto.Message
	isForBilling bool
}

// listChangeRequests prepares the database, and returns a request for each method of AdminService that has a write mode.
func (o operator) listChangeRequests() []changeRequest {
	ctx, labels := o.t.Context(), map[string]string{"org": "acme"}
	included, paused := &rationv1.Counter{Limit: "included", Labels: labels}, &rationv1.Selector{User: "mallory"}
	settledID := o.assertReserves("alice", labels, granted).GetReservationId()
	requireSuccess(o.caller.Settle(ctx, &rationv1.SettleRequest{ReservationId: settledID}))
	o.AdvanceClock(time.Hour)
	openID := o.assertReserves("alice", labels, granted).GetReservationId()
	requireSuccess(o.admin.SetAccount(ctx, &rationv1.SetAccountRequest{Account: "globex", Plan: new("pro")}))
	requireSuccess(o.admin.Pause(ctx, &rationv1.PauseRequest{Selector: paused}))
	requireSuccess(o.admin.Grant(ctx, &rationv1.GrantRequest{
		Counter: included, Amount: 5, RequestId: "payment", Expiry: &rationv1.GrantRequest_NeverExpires{NeverExpires: true},
	}))
	o.waitForRollup()
	o.Exec("UPDATE ration.counters SET reserved = reserved + 1 WHERE subject = 'acme'")
	return []changeRequest{
		{"Override", &rationv1.OverrideRequest{Counter: included, Change: &rationv1.OverrideRequest_Max{Max: 7}, RequestId: "1"}, true},
		{"Grant", &rationv1.GrantRequest{Counter: included, Amount: 1, RequestId: "2"}, true},
		{"Revoke", &rationv1.RevokeRequest{Counter: included, Id: "payment"}, true},
		{"Correct", &rationv1.CorrectRequest{ReservationId: settledID, Change: &rationv1.CorrectRequest_Void{Void: true}, Reason: "test"}, true},
		{"RefundReservation", &rationv1.RefundReservationRequest{ReservationId: openID, Reason: "test"}, true},
		{"Adjust", &rationv1.AdjustRequest{Counter: included, Used: new(int64(9))}, true},
		{"SetAccount", &rationv1.SetAccountRequest{Account: "acme", Plan: new("pro"), RequestId: "3"}, true},
		{"RemoveAccount", &rationv1.RemoveAccountRequest{Account: "globex"}, true},
		{"UploadAccounts", &rationv1.UploadAccountsRequest{UploadId: "4", PartNumber: 1, Data: []byte("account\ninitech\n")}, true},
		{"ImportAccounts", &rationv1.ImportAccountsRequest{Csv: []byte("account,plan\nhooli,pro\n")}, true},
		{"ApplyPolicy", &rationv1.ApplyPolicyRequest{Yaml: accountPolicy + "  new: {unit: requests, window: day, max: 5}\n"}, false},
		{"Pause", &rationv1.PauseRequest{RequestId: "5"}, false},
		{"Resume", &rationv1.ResumeRequest{Selector: paused, RequestId: "6"}, false},
		{"LoadTimeZones", &rationv1.LoadTimeZonesRequest{Version: "2099a"}, false},
		{"Audit", &rationv1.AuditRequest{Repair: true}, false},
		{"Prune", &rationv1.PruneRequest{Before: timestamppb.New(o.Now())}, false},
	}
}

// hashTables returns a digest of each table, except those that background tasks write.
func (o operator) hashTables() string {
	return o.Query(`SELECT tablename, md5(query_to_xml(format('SELECT t::text FROM ration.%I AS t ORDER BY 1', tablename), false, false, '')::text)
		FROM pg_tables WHERE schemaname = 'ration' AND tablename NOT IN ('expiry_queue', 'heartbeat', 'rollup_state', 'readers') ORDER BY 1`)
}

// callOverGRPC sends request to a method of AdminService, and reads every response.
func (o operator) callOverGRPC(conn *grpc.ClientConn, method string, request proto.Message) error {
	stream := requireSuccess(conn.NewStream(o.t.Context(), &grpc.StreamDesc{ServerStreams: true}, "/ration.v1.AdminService/"+method))
	_ = stream.SendMsg(request) // The status comes from RecvMsg.
	for {
		if err := stream.RecvMsg(&emptypb.Empty{}); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

func (o operator) callOverHTTP(key, method string, request proto.Message) (statusCode int) {
	path := strings.ToLower(regexp.MustCompile(`\B[A-Z]`).ReplaceAllString(method, "_$0"))
	post := requireSuccess(http.NewRequestWithContext(o.t.Context(), http.MethodPost,
		"http://"+o.Replicas[0].GetHTTPAddr()+"/v1/admin/"+path, bytes.NewReader(requireSuccess(protojson.Marshal(request)))))
	post.Header.Set("Authorization", "Bearer "+key)
	response := requireSuccess(http.DefaultClient.Do(post)) //nolint:bodyclose // The next line closes it.
	defer response.Body.Close()
	requireSuccess(io.Copy(io.Discard, response.Body))
	return response.StatusCode
}

// listFlagVariants returns request with each combination of its plain bool fields.
func listFlagVariants(request proto.Message) []proto.Message {
	variants, fields := []proto.Message{request}, request.ProtoReflect().Descriptor().Fields()
	for i := range fields.Len() {
		if field := fields.Get(i); field.Kind() == protoreflect.BoolKind && field.ContainingOneof() == nil {
			for _, variant := range variants {
				toggled := proto.Clone(variant).ProtoReflect()
				toggled.Set(field, protoreflect.ValueOfBool(!toggled.Get(field).Bool()))
				variants = append(variants, toggled.Interface())
			}
		}
	}
	return variants
}

func isPreview(request proto.Message) bool {
	dryRun, hasDryRun := request.(interface{ GetDryRun() bool })
	audit, isAudit := request.(*rationv1.AuditRequest)
	return hasDryRun && dryRun.GetDryRun() || isAudit && !audit.GetRepair()
}

func TestRolesChangeOnlyWhatTheyMay(t *testing.T) {
	o := startOperator(t, accountPolicy)
	changes := o.listChangeRequests()
	before := o.hashTables()
	for _, key := range []string{rationtest.ViewerKey, rationtest.BillingKey} {
		conn := o.Dial(0, key)
		session := requireSuccess(rationv1.NewAdminServiceClient(conn).GetSession(t.Context(), &rationv1.GetSessionRequest{}))
		for _, method := range listMethodNames(&rationv1.AdminService_ServiceDesc) {
			index := slices.IndexFunc(changes, func(c changeRequest) bool { return c.method == method })
			isAllowed := index < 0 || changes[index].isForBilling && key == rationtest.BillingKey
			if slices.Contains(session.GetMethods(), method) != isAllowed {
				t.Errorf("%s: the session of %s lists it: %v, expected %v", method, session.GetRole(), !isAllowed, isAllowed)
			}
			if isAllowed {
				continue
			}
			for _, request := range listFlagVariants(changes[index].request) {
				expectedCode, expectedHTTP := codes.PermissionDenied, http.StatusForbidden
				if isPreview(request) {
					expectedCode, expectedHTTP = codes.OK, http.StatusOK
				}
				if err, code := o.callOverGRPC(conn, method, request), o.callOverHTTP(key, method, request); status.Code(err) != expectedCode || code != expectedHTTP {
					t.Errorf("%s(%v) as %s: got %v and HTTP %d, expected %v", method, request, session.GetRole(), err, code, expectedCode)
				}
			}
		}
		for method, code := range callEveryMethod(t.Context(), conn, &rationv1.QuotaService_ServiceDesc) {
			if isRead := strings.HasPrefix(method, "Get"); isRead == (code == codes.PermissionDenied) {
				t.Errorf("QuotaService.%s as %s: got %v", method, session.GetRole(), code)
			}
		}
	}
	if after := o.hashTables(); after != before {
		t.Errorf("the tables changed from\n%s\nto\n%s", before, after)
	}

	// The same requests do take effect with a role that may send them.
	billing, admin := o.Dial(0, rationtest.BillingKey), o.Dial(0, rationtest.AdminKey)
	for _, c := range changes {
		if c.method == "LoadTimeZones" { // Its request lacks the zone files.
			continue
		}
		conn := map[bool]*grpc.ClientConn{true: billing, false: admin}[c.isForBilling]
		before = o.hashTables()
		if err := o.callOverGRPC(conn, c.method, c.request); err != nil || o.hashTables() == before {
			t.Errorf("%s: got %v, expected a change", c.method, err)
		}
	}
}
