import js from '@eslint/js';
import { defineConfig, globalIgnores } from 'eslint/config';
import globals from 'globals';

import { exemptFiles } from './tools/javascript/exempt.js';

const browserFiles = ['client/**/*.js', 'examples/chat/**/*.js', 'server/internal/dashboard/**/*.js'];
const testFiles = ['e2e/**/*.{js,mjs}', '**/*.test.{js,mjs}'];

export default defineConfig(
  globalIgnores(exemptFiles),
  js.configs.recommended,
  {
    rules: {
      'eqeqeq': ['error', 'smart'],
      'no-eval': 'error',
      'no-implied-eval': 'error',
      'no-throw-literal': 'error',
      'no-var': 'error',
      'prefer-const': 'error',
    },
  },
  { files: browserFiles, languageOptions: { globals: globals.browser } },
  { ignores: browserFiles, languageOptions: { globals: globals.nodeBuiltin } },
  // A test runs in Node.js, and may evaluate functions in a page.
  { files: testFiles, languageOptions: { globals: { ...globals.browser, ...globals.nodeBuiltin } } },
);
