// Writes the types of the HTTP API as a declaration file, so that tsc checks the console against the protos.

import { writeFileSync } from 'node:fs';

import openAPI from '../../server/internal/httpapi/openapi.json' with { type: 'json' };

/**
 * @typedef {object} Schema
 * @property {string} [$ref]
 * @property {string} [type]
 * @property {boolean} [nullable]
 * @property {string[]} [enum]
 * @property {Schema[]} [allOf]
 * @property {Schema} [items]
 * @property {Record<string, Schema>} [properties]
 * @property {Schema | boolean} [additionalProperties]
 */

/** @param {string} reference A schema's name, or a JSON pointer to it. */
const getTypeName = (reference) => reference.replace(/.*[/.]/, '');

/**
 * Every property is required, because a response includes the fields that have their default value.
 * @param {Schema} schema
 * @returns {string}
 */
function formatType(schema) {
  if (schema.nullable) return `${formatType({ ...schema, nullable: false })} | null`;
  if (schema.$ref) return getTypeName(schema.$ref);
  if (schema.allOf) return schema.allOf.map(formatType).join(' & ');
  if (schema.enum) return schema.enum.map((value) => `'${value}'`).join(' | ');
  if (schema.items) return `Array<${formatType(schema.items)}>`;
  if (schema.properties) return `{ ${Object.entries(schema.properties).map(([name, type]) => `'${name}': ${formatType(type)};`).join(' ')} }`;
  if (typeof schema.additionalProperties === 'object') return `Record<string, ${formatType(schema.additionalProperties)}>`;
  return schema.type === 'integer' ? 'number' : schema.type ?? 'unknown';
}

const adminPrefix = '/v1/admin/';
const types = Object.entries(openAPI.components.schemas)
  .map(([name, schema]) => `  type ${getTypeName(name)} = ${formatType(/** @type {Schema} */ (schema))};`);
const methods = Object.entries(openAPI.paths).flatMap(([path, { post }]) => {
  /** @type {Record<string, {schema: Schema}>[]} */
  const [request, response] = [post.requestBody.content, post.responses[200].content];
  if (!path.startsWith(adminPrefix) || !response['application/json']) return [];
  const [requestType, responseType] = [request, response].map((content) => formatType(content['application/json'].schema));
  return `    ${path.slice(adminPrefix.length)}: { request: ${requestType}; response: ${responseType} };`;
});

writeFileSync(new URL('../../server/internal/dashboard/api.d.ts', import.meta.url),
  ['declare namespace Api {', ...types, '  interface Methods {', ...methods, '  }', '}', ''].join('\n'));
