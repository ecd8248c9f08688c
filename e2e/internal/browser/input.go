package browser

import (
	"context"
	"testing"

	"github.com/chromedp/cdproto/cdp"
	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/cdproto/page"
	"github.com/chromedp/chromedp"
)

// ShareWith returns the same tab for a subtest, whose failures it then reports. That is much
// cheaper than opening another tab.
func (p *Page) ShareWith(t *testing.T) *Page { return &Page{t, p.ctx} }

// AddStartupScript runs source in each later document of the tab, before the document's own scripts.
func (p *Page) AddStartupScript(source string) {
	p.t.Helper()
	sendCommand(p, page.AddScriptToEvaluateOnNewDocument, page.AddScriptToEvaluateOnNewDocumentParams{Source: source})
}

// ClickPoint presses and releases the left mouse button at a point of the viewport. clickCount is 2
// for the second click of a double click.
func (p *Page) ClickPoint(x, y float64, clickCount int) {
	p.t.Helper()
	p.RunActions(chromedp.MouseClickXY(x, y, chromedp.ClickCount(clickCount)))
}

// PasteText replaces the selection of the focused element with text, in one input event.
func (p *Page) PasteText(text string) {
	p.t.Helper()
	sendCommand(p, input.InsertText, input.InsertTextParams{Text: text})
}

func sendCommand[Params, Result any](p *Page, command cdp.Command[Params, Result], params Params) {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.ctx, actionTimeout)
	defer cancel()
	if _, err := chromedp.Call(ctx, command, params); err != nil {
		p.t.Fatal(err)
	}
}
