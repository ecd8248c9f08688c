// One question from Node, with no packages: reserve, call the model, settle.
//
//   ration dev
//   node ask.mjs
import { randomUUID } from "node:crypto";

const { RATION_URL = "http://127.0.0.1:7421", RATION_KEY = "" } = process.env;

// Returns the response, which may be a denial, or throws on an error.
async function ration(call, fields) {
  const response = await fetch(`${RATION_URL}/v1/${call}`, {
    method: "POST",
    headers: { authorization: `Bearer ${RATION_KEY}`, "content-type": "application/json" },
    body: JSON.stringify(fields),
    signal: AbortSignal.timeout(10_000),
  });
  if (!response.ok && !response.headers.has("x-quota-reason")) {
    throw new Error(`${call}: ${response.status} ${await response.text()}`);
  }
  return response.json();
}

// Stands in for a model.
async function askModel() {
  return { answer: "Forty-two.", usage: { input_tokens: 700, output_tokens: 250 } };
}

// With the request_id, a reserve whose reply was lost can be sent again.
const { granted, denial, reservation_id } = await ration("reserve", {
  user: "alice",
  estimate: { tokens: 1200 },
  request_id: randomUUID(),
});
if (!granted) {
  console.error(denial.message);
  process.exit(1);
}

const { answer, usage } = await askModel().catch(async (error) => {
  await ration("refund", { reservation_id });
  throw error;
});
await ration("settle", { reservation_id, usage });
console.log(answer);
