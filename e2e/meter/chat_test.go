package meter_test

import (
	"bufio"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/ration/ration/e2e/internal/browser"
)

// startChat builds and runs examples/chat in the background. Its result waits for the URL that the example prints.
func startChat(t *testing.T) (waitForURL func(*testing.T) string) {
	t.Helper()
	binary := filepath.Join(t.TempDir(), "chat")
	chat := exec.Command(binary, "-addr", "127.0.0.1:0", "-clock", "2030-01-31T23:00:00Z")
	chat.Stderr = t.Output()
	readFirstLine := sync.OnceValues(func() (string, error) {
		if output, err := exec.Command("go", "build", "-C", "../../examples", "-ldflags=-s -w", "-o", binary, "./chat").CombinedOutput(); err != nil {
			return "", fmt.Errorf("%w\n%s", err, output)
		}
		stdout, err := chat.StdoutPipe()
		if err == nil {
			err = chat.Start()
		}
		if err != nil {
			return "", err
		}
		return bufio.NewReader(stdout).ReadString('\n')
	})
	go readFirstLine() //nolint:errcheck // The calls below get the same result.
	t.Cleanup(func() {
		if _, err := readFirstLine(); err != nil {
			return
		}
		_ = chat.Process.Signal(os.Interrupt)
		if err := chat.Wait(); err != nil {
			t.Errorf("the example did not stop cleanly: %v", err)
		}
	})
	return func(t *testing.T) string {
		t.Helper()
		line, err := readFirstLine()
		if err != nil {
			t.Fatalf("the example did not start: %v", err)
		}
		return strings.TrimSpace(strings.TrimPrefix(line, "Open "))
	}
}

// faultyProxy forwards the browser's requests to the chat example.
type faultyProxy struct {
	target *httputil.ReverseProxy
	// shouldDropResponse makes it close the connection instead of responding to the next question.
	shouldDropResponse atomic.Bool
	questionCount      atomic.Int64
}

func (p *faultyProxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Method == http.MethodPost {
		p.questionCount.Add(1)
		if p.shouldDropResponse.Swap(false) {
			p.target.ServeHTTP(httptest.NewRecorder(), r)
			panic(http.ErrAbortHandler)
		}
	}
	p.target.ServeHTTP(w, r)
}

func testChat(t *testing.T, chromium *browser.Browser, chatURL string) {
	target, err := url.Parse(chatURL)
	if err != nil {
		t.Fatal(err)
	}
	proxy := &faultyProxy{target: httputil.NewSingleHostReverseProxy(target)}
	front := httptest.NewServer(proxy)
	t.Cleanup(front.Close)
	p := chromium.OpenPage(t, front.URL)

	// The example's clock runs, so the countdown depends on how long the test takes.
	const meter = meterState + `.replace(/in (1 hour|\d+ minutes)/, "in a while")`
	const inputText = `document.getElementById("question").value`
	waitForAnswer := func(prefix string) {
		t.Helper()
		p.WaitForValue(fmt.Sprintf(`document.querySelector("#log > [aria-busy=false]:last-child")?.textContent.slice(0, %d)`, len(prefix)), prefix)
	}
	submitQuestion := func(question string) {
		t.Helper()
		p.WaitForValue(focusedElement, "input")
		p.Eval(fmt.Sprintf("%s = %q", inputText, question))
		p.TypeKeys("\r")
	}
	assertSentCount := func(expected int64) {
		t.Helper()
		if actual := proxy.questionCount.Swap(0); actual != expected {
			t.Errorf("the browser sent %d requests, expected %d", actual, expected)
		}
	}
	saveScreenshot := func(name string) {
		t.Helper()
		if flag.Lookup("test.artifacts").Value.String() == "true" {
			p.SaveScreenshot(name)
		}
	}
	checkLayouts := func(name string) {
		t.Helper()
		const fitsWidth = `[document.body, document.forms[0]].every((box) => box.scrollWidth <= box.clientWidth)`
		p.SetViewport(320, 256, "light") // This is 1280 by 1024 at 400% zoom.
		p.WaitForValue(fitsWidth+` && document.getElementById("log").clientHeight >= document.querySelector("#log > :last-child").offsetHeight`, "true")
		saveScreenshot(name + "-zoom")
		p.SetViewport(360, 700, "dark")
		p.WaitForValue(fitsWidth, "true")
		saveScreenshot(name + "-phone")
		p.SetViewport(800, 680, "light")
		saveScreenshot(name)
	}

	// A double click asks once.
	p.SetViewport(800, 680, "light")
	p.WaitForValue(meter, "3 of 3 questions left today | 3 | enabled")
	p.RunActions(chromedp.Click("#suggestions button"), chromedp.DoubleClick("#suggestions button"))
	waitForAnswer("Before I answer")
	p.WaitForValue(meter, "2 of 3 questions left today | 2 | enabled")
	assertSentCount(1)

	// Spaces are not sent, and a failure before any output is not counted and keeps the text.
	submitQuestion("   ")
	for _, question := range []string{"Make the model fail", "Make the model crash"} {
		submitQuestion(question)
		p.WaitForValue(inputText, question)
		waitForAnswer("The model failed. That question was not counted.")
		p.WaitForValue(meter, "2 of 3 questions left today | 2 | enabled")
		assertSentCount(1)
	}
	p.WaitForValue(`fetch("/ask?user=alice", { method: "POST", body: new URLSearchParams({ question: " " }) }).then((r) => r.status)`, "400")
	assertSentCount(1)

	// The browser resends a question whose connection drops, and it counts once.
	proxy.shouldDropResponse.Store(true)
	submitQuestion("What if I close the tab?")
	waitForAnswer("The connection was lost after that question was counted.")
	p.WaitForValue(meter, "1 of 3 questions left today Last question for today. | 1 | enabled")
	assertSentCount(2)
	checkLayouts("near")

	// A model that hangs can be stopped.
	submitQuestion("<b>Hang</b>")
	p.WaitForValue(`fetch("/quota?user=alice").then((r) => r.headers.get("x-quota-remaining"))`, "0")
	saveScreenshot("waiting")
	p.TypeKeys("\t\r")
	waitForAnswer("Stopped.")
	p.WaitForValue(inputText, "<b>Hang</b>")
	p.WaitForValue(meter, exhaustedText+"a while. | 0 | disabled")
	submitQuestion("One more")
	p.WaitForValue(`[...document.querySelectorAll(".question")].at(-1).textContent`, "<b>Hang</b>")

	p.RunActions(chromedp.Click(`nav [href="?user=bob"]`))
	p.WaitForValue(meter, "Questions today: ready | - | enabled")
	submitQuestion("Hello")
	waitForAnswer("Daily limit reached (3/3).")
	p.WaitForValue(inputText, "Hello")
	p.WaitForValue(meter, exhaustedText+"a while. | 0 | disabled")

	p.RunActions(chromedp.Click(`nav [href="?user=visitor"]`))
	p.WaitForValue(meter, "1 of 1 question left today Last question for today. | 1 | enabled")
	const isInvitationVisible = `document.getElementById("invitation").checkVisibility()`
	p.WaitForValue(isInvitationVisible, "false")
	submitQuestion("When does it reset?")
	waitForAnswer("At midnight UTC.")
	p.WaitForValue(isInvitationVisible, "true")
	p.WaitForValue(inputText, "")
	checkLayouts("visitor")
}
