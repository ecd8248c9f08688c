// Package dashboard serves the console, the web pages for operators. Its static files contain no
// data, so they require no key: the page prompts for one, and sends it with each call to AdminService.
package dashboard

import (
	"embed"
	"net/http"
	"strings"
)

//go:embed index.html assets
var files embed.FS

// contentPolicy restricts the page's resources and requests to this server. It allows no
// trusted types, so the browser also rejects any attempt to parse a string as HTML.
const contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

// IsPolledMethod reports whether an open page may call method, an RPC of AdminService, every few seconds.
func IsPolledMethod(method string) bool {
	return strings.HasPrefix(method, "Get") || strings.HasPrefix(method, "List") ||
		method == "Top" || method == "Search" || method == "DiffPolicies"
}

// RegisterRoutes adds the page at / and its files under /assets/.
func RegisterRoutes(mux *http.ServeMux) {
	server := http.FileServerFS(files)
	serveFile := func(w http.ResponseWriter, r *http.Request) {
		h := w.Header()
		h.Set("Content-Security-Policy", contentPolicy)
		h.Set("Cross-Origin-Opener-Policy", "same-origin")
		h.Set("X-Content-Type-Options", "nosniff")
		h.Set("Cache-Control", "no-cache") // A page must not mix the files of two releases.
		server.ServeHTTP(w, r)
	}
	mux.HandleFunc("GET /{$}", serveFile)
	mux.HandleFunc("GET /assets/{file}", serveFile)
	mux.HandleFunc("GET /assets/{directory}/{file}", serveFile)
}
