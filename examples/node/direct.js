// One question with Reserve and Settle over HTTP, with retries that cannot charge twice. It needs no packages.
//
//   ration dev
//   node direct.js

import { randomUUIDv7 } from 'node:crypto';
import { setTimeout } from 'node:timers/promises';

/**
 * The requests and responses that this file uses. /openapi.json describes all of them.
 * @typedef {{ input_tokens: number, output_tokens: number }} Usage
 * @typedef {object} Calls
 * @property {[
 *   { user: string, request_id: string, estimate: Usage, labels?: Record<string, string> },
 *   { granted: true, reservation_id: string } | { granted: false, denial: { reason: string, message: string } },
 * ]} reserve
 * @property {[{ reservation_id: string, usage: Usage }, unknown]} settle
 * @property {[{ reservation_id: string }, unknown]} refund
 */

const { RATION_URL = 'http://127.0.0.1:7421', RATION_KEY = '' } = process.env;
const MAX_ATTEMPTS = 6;
const RETRYABLE_STATUSES = [429, 502, 503, 504];

/**
 * Returns Ration's response, which may be a denial. Every attempt has the same body, so one
 * that was committed and not acknowledged is a duplicate, and changes nothing.
 * @template {keyof Calls} Name
 * @param {Name} name
 * @param {Calls[Name][0]} request
 * @returns {Promise<Calls[Name][1]>}
 */
async function callRation(name, request) {
  for (let attempt = 1; ; attempt++) {
    let isRetryable = true; // After a network error or a timeout, the outcome is unknown.
    try {
      const response = await fetch(`${RATION_URL}/v1/${name}`, {
        method: 'POST',
        headers: { authorization: `Bearer ${RATION_KEY}`, 'content-type': 'application/json' },
        body: JSON.stringify(request),
        signal: AbortSignal.timeout(10_000),
      });
      // A denial is a 429 or a 503 too, and this header tells it from an error.
      if (response.ok || response.headers.has('x-quota-reason')) return await response.json();
      isRetryable = RETRYABLE_STATUSES.includes(response.status);
      throw new Error(`${name} failed with status ${response.status}: ${await response.text()}`);
    } catch (error) {
      if (!isRetryable || attempt === MAX_ATTEMPTS) throw error;
    }
    await setTimeout(50 * 2 ** attempt * (0.5 + Math.random()));
  }
}

/**
 * Replace this with a call to your model.
 * @returns {Promise<{ answer: string, usage: Usage }>}
 */
async function callModel() {
  return { answer: 'Forty-two.', usage: { input_tokens: 700, output_tokens: 250 } };
}

// The request_id is generated once, outside the retries.
const reserved = await callRation('reserve', { user: 'alice', request_id: randomUUIDv7(), estimate: { input_tokens: 700, output_tokens: 500 } });
if (reserved.granted) {
  const { reservation_id } = reserved;
  const { answer, usage } = await callModel().catch(async (error) => {
    await callRation('refund', { reservation_id });
    throw error;
  });
  console.log(answer);
  // If every attempt fails, the reservation expires and its estimate is charged.
  await callRation('settle', { reservation_id, usage });
} else {
  console.error(reserved.denial.message);
  process.exitCode = 1;
}
