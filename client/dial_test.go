package client_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"

	"github.com/ration/ration/client"
)

func TestTLSIsTheDefaultExceptOnLoopback(t *testing.T) {
	for host, plaintext := range map[string]bool{
		"127.0.0.1:7420": true, "127.8.8.8:7420": true, "[::1]:7420": true, "LocalHost:7420": true, ":7420": true,
		"ration.test:7420": false, "192.0.2.1:7420": false, "localhost.example.test:7420": false, "127.0.0.1.example.test:7420": false,
	} {
		synctest.Test(t, func(t *testing.T) {
			f := newFakeServer(t) // It uses plaintext for every address.
			if _, err := f.newClient(t, host).Reserve(t.Context(), aliceRequest); (err == nil) != plaintext {
				t.Errorf("%s: %v", host, err)
			}
			requireReserve(t, f.newClient(t, host, client.WithPlaintext()), aliceRequest)
		})
	}
}

func TestWithTLSChecksTheServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		public, private, err := ed25519.GenerateKey(nil)
		requireNoError(t, err)
		template := &x509.Certificate{DNSNames: []string{"localhost"}, NotAfter: time.Now().Add(time.Hour)}
		der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
		requireNoError(t, err)
		cert, err := x509.ParseCertificate(der)
		requireNoError(t, err)
		tlsConfig := &tls.Config{RootCAs: x509.NewCertPool()}
		tlsConfig.RootCAs.AddCert(cert)

		f := newFakeServer(t, grpc.Creds(credentials.NewServerTLSFromCert(&tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private})))
		requireReserve(t, f.newClient(t, "localhost:7420", client.WithTLS(tlsConfig)), aliceRequest)
		if err := requireReserveError(t, f.newClient(t, "other.test:7420", client.WithTLS(tlsConfig)), aliceRequest); !strings.Contains(err.Error(), "certificate") {
			t.Errorf("under another name: %v", err)
		}
	})
}

func TestTheKeyIsSent(t *testing.T) {
	runInBubble(t, func(t *testing.T, quota *client.Client, f *fakeServer) {
		f.runLocked(func() { f.key = "secret" })
		requireReserve(t, quota, aliceRequest)
		keyless := f.newClient(t, "localhost")
		assertDuration(t, 0, 100*ms, func() { assertCode(t, requireReserveError(t, keyless, aliceRequest), codes.Unauthenticated) })
		requireNoError(t, keyless.Close(t.Context()))
		f.assertMethods(t, "reserve")
	}, client.WithKey("secret\r\n"))
}

func TestNewStreamsSpreadOverNewReplicas(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, names := newFakeServer(t), manual.NewBuilderWithScheme("passthrough")
		var state resolver.State
		for i := range 3 {
			state.Addresses = append(state.Addresses, resolver.Address{Addr: fmt.Sprint("replica-", i)})
		}
		names.InitialState(resolver.State{Addresses: state.Addresses[:1]})
		quota := f.newClient(t, "localhost", client.WithDialOptions(grpc.WithResolvers(names)))
		requireReserve(t, quota, aliceRequest)

		names.InitialState(state)
		for range 80 { // The probability of missing a replica is 10^-13.
			f.closeConnections()
			requireReserve(t, quota, aliceRequest)
		}
		if dialed := readField(f, &f.dials); len(dialed) != 81 || len(slices.Compact(slices.Sorted(slices.Values(dialed)))) != 3 {
			t.Errorf("dialed %v", dialed)
		}
	})
}

func TestNewReportsTheInvalidOption(t *testing.T) {
	const addr = "127.0.0.1:7420"
	for _, c := range []struct {
		expected, addr string
		options        []client.Option
	}{
		{"host:port", "", nil},
		{"host:port", "http://127.0.0.1:7421", nil},
		{"WithKey", addr, []client.Option{client.WithKey("two\nlines")}},
		{"not both", addr, []client.Option{client.WithTLS(nil), client.WithPlaintext()}},
		{"WithTimeout", addr, []client.Option{client.WithTimeout(0)}},
		{"WithMaxOwed", addr, []client.Option{client.WithMaxOwed(0)}},
		{"WithOnLost", addr, []client.Option{client.WithOnLost(nil)}},
		{"Alarm is required", addr, []client.Option{client.WithFailOpen(client.FailOpen{For: time.Minute})}},
		{"For must be", addr, []client.Option{client.WithFailOpen(client.FailOpen{Alarm: func(error) {}})}},
	} {
		if _, err := client.New(c.addr, c.options...); err == nil || !strings.Contains(err.Error(), c.expected) {
			t.Errorf("got %v, expected %q", err, c.expected)
		}
	}
}
