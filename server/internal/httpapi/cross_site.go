package httpapi

import (
	"net/http"
	"strings"

	"google.golang.org/grpc/codes"

	"github.com/ration/ration/internal/loopback"
	"github.com/ration/ration/server/internal/grpcapi"
)

var (
	errCrossSite = grpcapi.NewError(codes.PermissionDenied, "CROSS_SITE",
		"the request comes from a page of another origin: call Ration from a backend, not from a browser")
	errForeignHost = grpcapi.NewError(codes.PermissionDenied, "FOREIGN_HOST",
		"Host is not a loopback address, and this server has no keys: use localhost or 127.0.0.1, or run `ration serve`")
)

// rejectCrossSite prevents cross-site request forgery. If the server requires no key, it also
// checks Host and Origin, because DNS rebinding can resolve any name to a loopback address.
func rejectCrossSite(next http.Handler, isKeyless bool) http.Handler {
	crossOrigin := http.NewCrossOriginProtection()
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case isKeyless && !loopback.IsLocalAddress(r.Host):
			writeError(w, errForeignHost)
		case isKeyless && hasForeignOrigin(r), crossOrigin.Check(r) != nil:
			writeError(w, errCrossSite)
		default:
			next.ServeHTTP(w, r)
		}
	})
}

func hasForeignOrigin(r *http.Request) bool {
	origin := r.Header.Get("Origin")
	_, host, _ := strings.Cut(origin, "://")
	return origin != "" && !strings.EqualFold(host, r.Host)
}
