// Package browser controls a headless Chromium for the tests of the dashboard and the meter.
// The browser resolves no host name but localhost.
package browser

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
)

// actionTimeout is long, because only a failing test waits for all of it.
const actionTimeout = 30 * time.Second

// A Browser is one Chromium process with an empty profile.
type Browser struct{ ctx context.Context }

// Launch starts the Chromium on PATH until the test ends. Without one it skips
// the test, or fails it if CI=true. Starting takes a second: share it among subtests.
func Launch(t *testing.T) *Browser {
	t.Helper()
	options := append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(findChromium(t)),
		chromedp.WSURLReadTimeout(2*actionTimeout),
		chromedp.DisableGPU,
		chromedp.Flag("no-sandbox", os.Geteuid() == 0), // Chromium's sandbox refuses root.
		chromedp.Flag("disable-quic", true),
		chromedp.Flag("disable-component-update", true),
		chromedp.Flag("no-proxy-server", true),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"),
	)
	ctx, stop := chromedp.NewExecAllocator(context.WithoutCancel(t.Context()), options...)
	t.Cleanup(stop)
	ctx, cancel := chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	if err := chromedp.Do(ctx); err != nil {
		t.Fatalf("starting Chromium: %v", err)
	}
	return &Browser{ctx}
}

func findChromium(t *testing.T) string {
	t.Helper()
	for _, name := range []string{"chromium", "chromium-browser", "google-chrome"} {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	if os.Getenv("CI") == "true" {
		t.Fatal("chromium is not on PATH")
	}
	t.Skip("this test needs chromium on PATH")
	return ""
}

// A Page is one tab. Its methods fail the test on any error.
type Page struct {
	t   *testing.T
	ctx context.Context
}

// OpenPage loads url in a new tab, which closes when the test ends. An uncaught
// exception in the page fails the test.
func (b *Browser) OpenPage(t *testing.T, url string) *Page {
	t.Helper()
	ctx, cancel := chromedp.NewContext(b.ctx)
	console, done := chromedp.Console(ctx), make(chan struct{})
	go func() {
		defer close(done)
		for message, err := range console {
			if err == nil && message.IsException() {
				t.Errorf("uncaught exception in the page: %s", message)
			}
		}
	}()
	t.Cleanup(func() { cancel(); <-done })
	p := &Page{t, ctx}
	p.RunActions(chromedp.Navigate(url))
	return p
}

// RunActions runs chromedp actions.
func (p *Page) RunActions(actions ...chromedp.Action[chromedp.Void]) {
	p.t.Helper()
	runAction(p, chromedp.Steps(actions...))
}

// Eval returns the value of a JavaScript expression as a string, after awaiting it.
func (p *Page) Eval(expression string) string {
	p.t.Helper()
	return runAction(p, newEvaluateAction(expression))
}

// WaitForValue waits until a JavaScript expression has the value expected. It keeps
// waiting across a navigation.
func (p *Page) WaitForValue(expression, expected string) {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.ctx, 2*actionTimeout)
	defer cancel()
	for deadline := time.Now().Add(actionTimeout); ; time.Sleep(10 * time.Millisecond) {
		got, err := chromedp.Run(ctx, newEvaluateAction(expression))
		if err == nil && got == expected {
			return
		}
		if time.Now().After(deadline) {
			p.t.Fatalf("%s\n got %q (error: %v)\nexpected %q", expression, got, err, expected)
		}
	}
}

// TypeKeys presses keys in the focused element; "\t" is Tab and "\r" is Enter.
func (p *Page) TypeKeys(keys string) {
	p.t.Helper()
	p.RunActions(chromedp.KeyEvent(keys))
}

// SetViewport sets the viewport in CSS pixels, and the "light" or "dark" colour scheme.
func (p *Page) SetViewport(width, height int64, scheme string) {
	p.t.Helper()
	p.RunActions(chromedp.EmulateViewport(width, height))
	_, err := chromedp.Call(p.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
		Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
	})
	if err != nil {
		p.t.Fatal(err)
	}
}

// SaveScreenshot saves name.png among the test's artifacts, which go test -artifacts keeps.
func (p *Page) SaveScreenshot(name string) {
	p.t.Helper()
	if err := os.WriteFile(filepath.Join(p.t.ArtifactDir(), name+".png"), runAction(p, chromedp.FullScreenshot(100)), 0o600); err != nil {
		p.t.Fatal(err)
	}
}

func newEvaluateAction(expression string) chromedp.Action[string] {
	return chromedp.Evaluate[string]("(async () => String(await ("+expression+")))()", chromedp.EvalAwaitPromise)
}

func runAction[T any](p *Page, action chromedp.Action[T]) T {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.ctx, actionTimeout)
	defer cancel()
	result, err := chromedp.Run(ctx, action)
	if err != nil {
		p.t.Fatal(err)
	}
	return result
}
