// One streamed question through the proxy. Only the base URL and the API key differ from a direct call.
//
//   RATION_UPSTREAM_KEYS=openai:$OPENAI_API_KEY ration dev
//   npm install openai
//   RATION_TOKEN=<the token that dev prints> node proxy.js MODEL

import OpenAI from 'openai';

const { RATION_PROXY_URL = 'http://127.0.0.1:7422', RATION_TOKEN = '' } = process.env;
const openai = new OpenAI({ baseURL: `${RATION_PROXY_URL}/openai/v1`, apiKey: RATION_TOKEN });

try {
  const { data: stream, response } = await openai.chat.completions
    .create({ model: process.argv[2], messages: [{ role: 'user', content: 'What is six times seven?' }], max_completion_tokens: 500, stream: true })
    .withResponse();
  for await (const chunk of stream) process.stdout.write(chunk.choices[0]?.delta.content ?? '');

  const { headers } = response;
  console.log(headers.has('x-quota-remaining') ? `\nRemaining ${headers.get('x-quota-unit')}: ${headers.get('x-quota-remaining')}` : '');
} catch (error) {
  // Only a denial has this header. Its message is written for the end user.
  if (!(error instanceof OpenAI.APIError && error.headers?.has('x-quota-reason'))) throw error;
  console.error(error.message);
  process.exitCode = 1;
}
