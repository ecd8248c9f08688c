package server_test

import (
	"io"
	"net/http"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/ration/ration/internal/testing/pgtest"
)

// These tests cover which database errors make a replica not ready.

func TestReadinessFollowsTheDatabase(t *testing.T) {
	s := newScenario(t, dailyAndBudgetPolicy)
	replica, proxy := s.addProxiedReplica()
	health := healthv1.NewHealthClient(s.Dial(replica, ""))
	getStatusCode := func(path string) int {
		response, err := http.Get("http://" + s.Replicas[replica].GetHTTPAddr() + path)
		s.requireNoError(err)
		defer response.Body.Close()
		return response.StatusCode
	}
	waitForStatus := func(expected healthv1.HealthCheckResponse_ServingStatus, code int) {
		s.WaitUntil("the replica is "+expected.String(), func() bool {
			got, err := health.Check(t.Context(), &healthv1.HealthCheckRequest{})
			return err == nil && got.GetStatus() == expected && getStatusCode("/readyz") == code && getStatusCode("/healthz") == http.StatusOK
		})
	}
	waitForStatus(healthv1.HealthCheckResponse_SERVING, http.StatusOK)

	proxy.DropTraffic()
	calls := newBatchStream(t, s.Service, replica)
	for n := 0; n < 8000; n += 1000 {
		s.requireNoError(calls.stream.Send(newReserveBatch(n, 1000)))
	}
	if got := calls.countErrorReasons(8000); got["DATABASE_UNAVAILABLE"] != 8000 {
		t.Errorf("with traffic to Postgres dropped got %v, expected only DATABASE_UNAVAILABLE", got)
	}
	waitForStatus(healthv1.HealthCheckResponse_NOT_SERVING, http.StatusServiceUnavailable)

	proxy.RestoreTraffic()
	waitForStatus(healthv1.HealthCheckResponse_SERVING, http.StatusOK)
	s.requireNoError(getError(s.NewQuotaClient(replica).Reserve(t.Context(), newTenTokenReserve("alice", ""))))
}

// failHistoryInserts makes every insert into ration.history raise sqlState.
func (s *scenario) failHistoryInserts(sqlState string) {
	pgtest.SkipOnCitus(s.t, "a distributed table cannot have the trigger that raises the error")
	s.Exec(`CREATE SEQUENCE public.failures;
		CREATE FUNCTION public.fail() RETURNS trigger LANGUAGE plpgsql AS
		$$ BEGIN PERFORM nextval('public.failures'); RAISE SQLSTATE '` + sqlState + `'; END $$;
		CREATE TRIGGER fail BEFORE INSERT ON ration.history EXECUTE FUNCTION public.fail()`)
}

func TestErrorOtherThanAnOutageIsNotUnavailable(t *testing.T) {
	for reason, cause := range map[string]func(*scenario){
		"DATABASE_ERROR": func(s *scenario) { s.failHistoryInserts("42501") }, // insufficient_privilege
		"POLICY_UNREADABLE": func(s *scenario) {
			s.Exec("UPDATE ration.policies SET source = 'limits: ['; UPDATE ration.settings SET revision = revision + 1")
			s.AddReplica() // It must start, so that `ration policy apply` can replace the policy.
		},
	} {
		t.Run(reason, func(t *testing.T) {
			s := newScenario(t, buildDailyPolicy("tokens", "100"))
			cause(s)
			for i, replica := range s.Replicas {
				_, err := s.NewQuotaClient(i).Reserve(t.Context(), newTenTokenReserve("alice", ""))
				if getErrorReason(err) != reason || status.Code(err) == codes.Unavailable || !replica.GetEngine().IsReady() {
					t.Errorf("got %v and ready = %v, expected %s from a ready replica", err, replica.GetEngine().IsReady(), reason)
				}
			}
		})
	}
}

func TestReplicaIsNotReadyWhileTheDiskIsFull(t *testing.T) {
	s := newScenario(t, buildDailyPolicy("tokens", "100"))
	s.failHistoryInserts("53100") // disk_full
	replica := s.Replicas[0].GetEngine()
	if _, err := s.NewQuotaClient(0).Reserve(t.Context(), newTenTokenReserve("alice", "")); status.Code(err) != codes.Unavailable {
		t.Fatalf("got %v, expected UNAVAILABLE", err)
	}
	s.WaitUntil("three probes have failed", func() bool {
		if replica.IsReady() {
			t.Fatal("the replica is ready while the disk is full")
		}
		return s.Query("SELECT last_value > 3 FROM public.failures") == "t"
	})
	s.Exec("DROP TRIGGER fail ON ration.history")
	s.WaitUntil("the replica is ready", replica.IsReady)
	s.AssertRows("SELECT count(*) FROM ration.history", "0")
}

func TestReplicaOnANewerSchemaReportsWhyItIsNotReady(t *testing.T) {
	s := newScenario(t, buildDailyPolicy("tokens", "100"))
	s.Exec(s.Store.ResolveNames(`CREATE OR REPLACE FUNCTION ration.check_version() RETURNS boolean LANGUAGE plpgsql STABLE AS
		$$ BEGIN RAISE SQLSTATE 'RA100'; END $$`))
	if _, err := s.NewQuotaClient(0).Reserve(t.Context(), newTenTokenReserve("alice", "")); getErrorReason(err) != "SCHEMA_NEWER" {
		t.Errorf("got %v, expected SCHEMA_NEWER", err)
	}
	response, err := http.Get("http://" + s.Replicas[0].GetHTTPAddr() + "/readyz")
	s.requireNoError(err)
	defer response.Body.Close()
	if body, _ := io.ReadAll(response.Body); !strings.Contains(string(body), "not ready: the schema is newer") {
		t.Errorf("/readyz returned %q, expected it to name the schema", body)
	}
}
