// The policy: its versions, the text of one, and its differences from another.

import { renderCard, renderCode, renderColumns, renderNote, renderPageHeading, renderPager, renderSegments, renderTag } from '../components/layout.js';
import { joinNodes, renderProse, renderText, renderTime } from '../components/text.js';
import { amendAddress, formatAddress } from '../core/address.js';
import { createNode } from '../core/dom.js';

/** @type {import('../core/refresh.js').PageLoader} */
export async function loadPolicyPage({ version, base, show, before }, call) {
  const latest = await call('list_policy_versions', {});
  if (latest.versions.length === 0) {
    return { title: 'Policy', content: [renderPageHeading('Policy'), renderNote('No policy has been applied. ', createNode('a', { href: '#/' }, 'The overview says how to start.'))] };
  }
  const versionInForce = latest.versions[0].version;
  const chosenVersion = parseVersion('version', version) || versionInForce;
  const showsDifferences = show === 'differences' || base !== undefined;
  const [policy, diff, { versions }] = await Promise.all([
    call('get_policy', { version: chosenVersion }),
    showsDifferences && call('diff_policies', { from_version: parseVersion('base', base), to_version: chosenVersion }),
    before ? call('list_policy_versions', { before_version: parseVersion('before', before) }) : latest,
  ]);
  const controls = renderSegments('Show', [
    { label: 'Text', changes: { show: undefined, base: undefined }, isCurrent: !diff },
    { label: 'Differences', changes: { show: 'differences' }, isCurrent: Boolean(diff) },
  ]);
  const oldestListed = versions.at(-1)?.version ?? 1;
  return {
    title: `Policy, version ${policy.version}`,
    content: [
      renderPageHeading([`Policy, version ${policy.version} `, policy.version === versionInForce ? renderTag('in force', 'ok') : renderTag('not in force', 'near')],
        { caption: ['Applied by ', renderText(policy.actor), ' on ', renderTime(policy.applied_at), '.'] }),
      renderColumns(
        diff ? renderCard({ id: 'policy', title: diff.from_version ? `Differences from version ${diff.from_version}` : 'Differences from no policy', controls }, renderDiff(diff))
          : renderCard({ id: 'policy', title: 'As it was applied', controls }, renderCode('The text of the policy', policy.yaml)),
        renderCard({ id: 'versions', title: 'Versions' },
          createNode('ul.rows', versions.map((entry) => renderVersion(entry, chosenVersion, versionInForce))),
          renderPager('before', before, oldestListed > 1 ? String(oldestListed) : ''))),
    ],
  };
}

/**
 * @param {string} name The parameter of the address.
 * @param {string} [text]
 */
function parseVersion(name, text = '0') {
  if (!/^\d{1,9}$/.test(text)) throw new RangeError(`The parameter “${name}” of the address must be the number of a version.`);
  return Number(text);
}

/**
 * @param {Api.PolicyVersion} entry
 * @param {number} chosenVersion
 * @param {number} versionInForce
 */
function renderVersion({ version, applied_at: appliedAt, actor, message }, chosenVersion, versionInForce) {
  const [older, newer] = [version, chosenVersion].sort((a, b) => a - b).map(String);
  return createNode('li', { key: version },
    createNode('div.line',
      createNode('span.names',
        createNode('b', createNode('a', { href: amendAddress({ version: String(version), base: undefined }), 'aria-current': version === chosenVersion }, `Version ${version}`)),
        version === versionInForce && renderTag('in force', 'ok')),
      version === chosenVersion ? createNode('small', 'Shown')
        : createNode('a.muted', { href: formatAddress('policy', { version: newer, base: older }) }, `Compare with ${chosenVersion}`)),
    message && createNode('p', renderProse(message)),
    createNode('p.muted', joinNodes([renderText(actor), renderTime(appliedAt)])));
}

/** @param {Api.DiffPoliciesResponse} diff */
function renderDiff({ changes, unified_diff: unifiedDiff }) {
  // The lines before the first hunk name the two sides, as the card's title does.
  const lines = unifiedDiff.slice(Math.max(0, unifiedDiff.search(/^@@/m))).trimEnd().split('\n');
  const selectors = new Map([['+', 'ins'], ['-', 'del'], ['@', 'span.muted']]);
  return [
    createNode('h3', 'In meaning'),
    changes.length > 0 ? createNode('ul.bullets', changes.map((change) => createNode('li', renderText(change)))) : renderNote('None.'),
    createNode('h3', 'In the text'),
    unifiedDiff ? renderCode('The differences in the text', createNode('div.diff', lines.map((line) => createNode(selectors.get(line[0]) ?? 'span', `${line}\n`)))) : renderNote('None.'),
  ];
}
