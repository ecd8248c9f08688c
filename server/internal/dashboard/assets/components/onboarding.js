// The first steps on a server that has no policy or no calls, as commands that work against this server.

import { createNode } from '../core/dom.js';
import { session } from '../core/session.js';
import { renderCode } from './layout.js';

/** @param {string} word */
const quoteForShell = (word) => (/^[\w.:=-]+$/.test(word) ? word : `'${word.replaceAll('\'', String.raw`'\''`)}'`);

function formatConnectionFlags() {
  const address = session.grpc_addr.replace(/^(0\.0\.0\.0|\[::\])?(?=:\d+$)/, location.hostname);
  return `--addr ${quoteForShell(address)} ${session.tls ? '--tls' : '--plaintext'}`;
}

/**
 * @param {string} title
 * @param {string} explanation
 * @param {string} command
 */
const renderStep = (title, explanation, command) => createNode('div.empty', createNode('h2', title),
  !session.keyless && [
    createNode('p', 'In a terminal, run this and enter the secret of an admin key:'),
    renderCode('The command that reads the key', 'read -rs RATION_KEY && export RATION_KEY'),
  ],
  createNode('p', explanation), renderCode('The command', command));

export const renderPolicyStep = () => renderStep('Start with a policy',
  'A policy says who may use how much, and Ration takes no calls without one. This writes a small one and applies it:',
  'echo "limits:\n  daily: {per: user, unit: tokens, window: day, max: 100000}\n" > first-policy.yaml\n' +
  `ration policy apply first-policy.yaml ${formatConnectionFlags()}`);

export function renderFirstCallStep() {
  const labelFlags = session.required_labels.filter((name) => name !== 'user').map((name) => ` --label ${quoteForShell(`${name}=example`)}`).join('');
  return renderStep('No calls yet', 'A call appears here a few seconds after it is charged. This records one:',
    `ration record --user alice --tokens 950 --cost-usd 0.01${labelFlags} ${formatConnectionFlags()}`);
}
