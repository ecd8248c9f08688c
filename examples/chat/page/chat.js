const STORIES = new Map([
  ["alice", "Alice has three questions a day. If the model fails, the question is refunded."],
  ["bob", "Bob has used his three questions on his phone. This page does not ask beforehand, so it learns of that from the first refusal."],
  ["visitor", "A visitor who has not signed in gets one question a day, counted by network address."],
]);

const $ = (selector) => document.querySelector(selector);
const form = $("form"), meter = $("ration-meter"), input = $("#question"), stopButton = $("#stop");
const asked = new URLSearchParams(location.search).get("user");
const user = STORIES.has(asked) ? asked : "alice";

$("#story").textContent = STORIES.get(user);
$(`nav [href="?user=${user}"]`).ariaCurrent = "page";
$("#invitation").hidden = user !== "visitor";
const statusURL = `/quota?user=${user}`;
if (user !== "bob") meter.setAttribute("src", statusURL);

let pendingRequest = null; // the AbortController of the question that is being answered

form.onsubmit = (event) => {
  event.preventDefault();
  const question = input.value.trim();
  if (!canAsk() || !question) return;
  input.value = "";
  askQuestion(question);
};

for (const suggestion of $("#suggestions").children) {
  suggestion.onclick = ({ detail: clickCount }) => {
    input.focus();
    if (canAsk() && clickCount < 2) askQuestion(suggestion.textContent);
  };
}

stopButton.onclick = () => {
  pendingRequest?.abort();
  input.focus();
};

function canAsk() {
  return !pendingRequest && !$("#send").disabled;
}

async function askQuestion(question) {
  const { signal } = (pendingRequest = new AbortController());
  stopButton.hidden = false;
  say("question", question);
  const answer = say("answer", "");
  answer.ariaBusy = "true";
  try {
    // A browser resends a request if its connection drops. The key makes the app count it once.
    const headers = { "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-") };
    const response = await fetch(`/ask?user=${user}`, { method: "POST", headers, body: new URLSearchParams({ question }), signal });
    meter.update(response);
    if (!response.ok) return fail(answer, await messageOf(response), question);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let part; !(part = await reader.read()).done; ) answer.append(part.value);
  } catch {
    fail(answer, signal.aborted ? "Stopped." : "The connection was lost.", question);
    if (meter.hasAttribute("src")) meter.refresh(); // The question may have been counted.
  } finally {
    pendingRequest = null;
    stopButton.hidden = true;
    if (!meter.hasAttribute("src")) meter.setAttribute("src", statusURL);
    answer.ariaBusy = "false";
    answer.scrollIntoView({ block: "nearest" });
  }
}

function say(className, textContent) {
  const bubble = Object.assign(document.createElement("p"), { className, textContent });
  $("#log").append(bubble);
  bubble.scrollIntoView({ block: "nearest" });
  return bubble;
}

// Shows message after any partial answer, and restores question unless the user has typed another.
function fail(bubble, message, question) {
  bubble.classList.add("failed");
  bubble.append(bubble.textContent ? ` ${message}` : message);
  input.value ||= question;
}

// Ration's refusals are JSON, and the app's own errors plain text.
async function messageOf(response) {
  if (response.status === 409) return "The connection was lost after that question was counted.";
  const json = response.headers.get("content-type") === "application/json";
  return json ? (await response.json()).error.message : (await response.text()).trim();
}
