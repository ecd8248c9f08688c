package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"time"
)

const defaultAnswer = "I am only a fake model, but Ration counted that question, and charged these tokens as it would a real model's."

var hangPattern = regexp.MustCompile(`\bhang`) // It does not match "change".

var answers = []struct{ topic, text string }{
	{"count", "Before I answer, the app reserves one question and my likely cost. When I finish, it settles the tokens that I really used."},
	{"close", "Then you are charged for what I had written so far. The question still counts: closing the tab is not free."},
	{"reset", "At midnight UTC. The meter counts down and gives you the button back, even if this device's clock is wrong."},
}

// serveFakeModel streams a fixed answer in the format of OpenAI's chat
// completions. If the question contains "fail" it responds with 500, with "crash" it fails
// after responding with 200, and with "hang" it never finishes.
func serveFakeModel(w http.ResponseWriter, r *http.Request) {
	var request struct{ Messages []struct{ Content string } }
	if err := json.NewDecoder(r.Body).Decode(&request); err != nil || len(request.Messages) == 0 {
		http.Error(w, `{"error":{"message":"The request has no messages."}}`, http.StatusBadRequest)
		return
	}
	question := strings.ToLower(request.Messages[0].Content)
	if strings.Contains(question, "fail") {
		w.Header().Set("Retry-After-Ms", "100") // The SDK tries three times.
		http.Error(w, `{"error":{"message":"The model is down."}}`, http.StatusInternalServerError)
		return
	}

	w.Header().Set("Content-Type", "text/event-stream")
	fmt.Fprint(w, `data: {"choices":[{"delta":{"role":"assistant","content":""}}]}`+"\n\n")
	switch {
	case strings.Contains(question, "crash"):
		fmt.Fprint(w, `data: {"error":{"message":"The model crashed."}}`+"\n\n")
		return
	case hangPattern.MatchString(question):
		_ = http.NewResponseController(w).Flush() // It fails only if the app has disconnected.
		<-r.Context().Done()
		return
	}
	words := strings.SplitAfter(findAnswer(question), " ")
	for _, word := range words {
		fmt.Fprintf(w, "data: {\"choices\":[{\"delta\":{\"content\":%q}}]}\n\n", word)
		if http.NewResponseController(w).Flush() != nil {
			return
		}
		time.Sleep(20 * time.Millisecond)
	}
	fmt.Fprintf(w, "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":%d,\"completion_tokens\":%d}}\n\ndata: [DONE]\n\n",
		len(strings.Fields(question)), len(words))
}

func findAnswer(question string) string {
	for _, answer := range answers {
		if strings.Contains(question, answer.topic) {
			return answer.text
		}
	}
	return defaultAnswer
}
