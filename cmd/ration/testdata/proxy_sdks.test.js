// Calls the proxy with each official SDK. TestProxyWithTheNodeSDKs starts the servers, and then checks the ledger.

import assert from 'node:assert/strict';
import { createHmac } from 'node:crypto';
import process from 'node:process';
import { test } from 'node:test';

import Anthropic from '@anthropic-ai/sdk';
import { GoogleGenAI } from '@google/genai';
import OpenAI from 'openai';

const { PROXY_URL, PROXY_WITHOUT_RATION_URL, MODEL_SERVER_URL, TOKEN_SECRET } = process.env;
const messages = [{ role: 'user', content: 'Hi' }];

function signToken(claims) {
  const text = [{ alg: 'HS256', typ: 'JWT' }, claims].map((part) => Buffer.from(JSON.stringify(part)).toString('base64url')).join('.');
  return `${text}.${createHmac('sha256', TOKEN_SECRET).update(text).digest('base64url')}`;
}

// Each function returns the same interface for one SDK.
const adapters = {
  openai(url, apiKey, options) {
    const sdk = new OpenAI({ baseURL: `${url}/openai/v1`, apiKey, ...options });
    return {
      sdk,
      generateText: async (model, signal) => (await sdk.chat.completions.create({ model, messages, max_tokens: 100 }, { signal })).choices[0].message.content,
      async* streamText(model, signal) {
        for await (const chunk of await sdk.chat.completions.create({ model, messages, max_tokens: 100, stream: true }, { signal })) {
          yield chunk.choices[0].delta.content;
        }
      },
      getFirstModel: async () => (await sdk.models.list()).data[0].id,
    };
  },
  anthropic(url, apiKey, options) {
    const sdk = new Anthropic({ baseURL: `${url}/anthropic`, apiKey, ...options });
    return {
      generateText: async (model, signal) => (await sdk.beta.messages.create({ model, messages, max_tokens: 100 }, { signal })).content[0].text,
      async* streamText(model, signal) {
        for await (const event of await sdk.messages.create({ model, messages, max_tokens: 100, stream: true }, { signal })) {
          if (event.type === 'content_block_delta') yield event.delta.text;
        }
      },
      getFirstModel: async () => (await sdk.models.list()).data[0].id,
    };
  },
  gemini(url, apiKey) {
    const sdk = new GoogleGenAI({ httpOptions: { baseUrl: `${url}/gemini` }, apiKey, vertexai: false });
    const buildRequest = (model, abortSignal) => ({ model, contents: 'Hi', config: { maxOutputTokens: 100, abortSignal } });
    return {
      generateText: async (model, signal) => (await sdk.models.generateContent(buildRequest(model, signal))).text,
      async* streamText(model, signal) {
        for await (const chunk of await sdk.models.generateContentStream(buildRequest(model, signal))) yield chunk.text;
      },
      getFirstModel: async () => (await sdk.models.list()).page[0].name,
    };
  },
};

function createClient(name, user, { url = PROXY_URL, exp = Date.now() / 1000 + 3600, ...options } = {}) {
  return adapters[name](url, signToken({ sub: user, exp, labels: { org: 'acme' } }), { maxRetries: 0, ...options });
}

const waitForSignal = () => fetch(`${MODEL_SERVER_URL}/signal`);

for (const name of Object.keys(adapters)) {
  test(`${name}: plain and streamed calls, and the list of models`, async () => {
    assert.equal(await createClient(name, 'plain').generateText('small'), 'Hello there');
    assert.deepEqual(await Array.fromAsync(createClient(name, 'streamed').streamText('small')), ['Hello', ' there']);
    assert.equal(await createClient(name, 'listing').getFirstModel(), 'small');
  });

  test(`${name}: a denial shows its message, and is not retried`, async (t) => {
    const fetchMock = t.mock.method(globalThis, 'fetch');
    const client = createClient(name, `denied-${name}`, { maxRetries: 2 });
    await client.generateText('scarce');
    const expected = { status: 429, message: /Daily limit reached \(1\/1\)\. Resets at midnight UTC\./ };
    await assert.rejects(client.generateText('scarce'), expected);
    await assert.rejects(Array.fromAsync(client.streamText('scarce')), expected);
    assert.equal(fetchMock.mock.callCount(), 3);
  });

  test(`${name}: other refusals show their messages`, async () => {
    await assert.rejects(createClient(name, 'expired', { exp: 1 }).generateText('small'), { status: 401, message: /has expired/ });
    await assert.rejects(createClient(name, 'unpriced').generateText('unpriced'), { status: 400, message: /has no price/ });
    await assert.rejects(createClient(name, 'away', { url: PROXY_WITHOUT_RATION_URL }).generateText('small'), { status: 503, message: /cannot check your allowance/ });
  });

  test(`${name}: an event arrives before the next is sent, and cancelling reaches the upstream`, async () => {
    const controller = new AbortController();
    const { value } = await createClient(name, 'cancelled').streamText('hanging', controller.signal).next();
    assert.equal(value, 'Hello');
    await waitForSignal();
    controller.abort();
    await waitForSignal();
  });

  test(`${name}: an upstream that hangs or fails`, async () => {
    const controller = new AbortController();
    const rejection = assert.rejects(createClient(name, 'hanging').generateText('hanging', controller.signal), /abort/i);
    await waitForSignal();
    controller.abort();
    await Promise.all([rejection, waitForSignal()]);

    await assert.rejects(createClient(name, 'failing').generateText('failing'), { status: 500, message: /provider failed/ });
    await assert.rejects(createClient(name, 'unauthorized').generateText('unauthorized'), { status: 502, message: /rejected this service's account/ });
    await assert.rejects(Array.fromAsync(createClient(name, 'truncated').streamText('truncated')), /terminated|connection/i);
  });
}

test('openai: an upload is forwarded, and a file is refused', async () => {
  const { sdk } = createClient('openai', 'upload');
  const file = new File(['sound'], 'a.mp3');
  assert.equal((await sdk.audio.transcriptions.create({ model: 'small', file })).text, 'true');
  await assert.rejects(sdk.files.create({ file, purpose: 'batch' }), OpenAI.PermissionDeniedError);
});
