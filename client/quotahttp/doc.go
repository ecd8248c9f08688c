// Package quotahttp adds Ration to a Go web application.
//
// [Middleware] reserves quota for each request to a handler, [Transport] charges the
// calls of the OpenAI, Anthropic and Google SDKs, and [StatusHandler] and [MeterScript] show
// users their remaining quota. No response to an end user contains the amounts of a limit that
// is not visible. Errors that cannot be returned are logged through [log/slog].
package quotahttp
