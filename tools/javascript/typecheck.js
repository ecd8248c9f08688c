// Runs tsc on the source for Node.js and for browsers, and fails on any diagnostic outside the exempt
// files. A tsconfig cannot exempt a file, because tsc checks an excluded file that another one imports.

import { spawnSync } from 'node:child_process';

import { exemptFiles } from './exempt.js';

/**
 * Returns the diagnostics of tsc for a project, each with its indented continuation lines.
 * @param {string} project The path of a tsconfig.
 * @returns {string[]}
 */
function listDiagnostics(project) {
  const { error, status, stdout, stderr } = spawnSync('tsc', ['--pretty', 'false', '--project', project], { encoding: 'utf8' });
  if (error || stderr || status === null || (status !== 0 && !stdout)) {
    throw new Error(`tsc failed on ${project} with status ${status}: ${stderr}`, { cause: error });
  }
  return stdout.match(/^\S.*(\n .*)*/gm) ?? [];
}

const diagnostics = ['tools/javascript/tsconfig.json', 'tools/javascript/tsconfig.browser.json']
  .flatMap(listDiagnostics)
  .filter((diagnostic) => !exemptFiles.some((file) => diagnostic.startsWith(`${file}(`)));

if (diagnostics.length > 0) {
  console.error(diagnostics.join('\n'));
  process.exitCode = 1;
}
