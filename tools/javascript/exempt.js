// These files predate the linters, and neither ESLint nor tsc checks them. Do not add to the list.
export const exemptFiles = [
  'client/quotahttp/meter.js',
  'examples/chat/page/chat.js',
  'examples/http/ask.mjs',
];
