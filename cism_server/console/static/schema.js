// Turns what was pasted into the schema box into a `response_format`.
// People paste a schema as their code holds it, and a wrapper taken for a schema would enforce nothing.

const WRAPPER_TYPES = [undefined, "json_schema", "function"];
const WRAPPER_KEYS = ["response_format", "text", "format", "json_schema", "schema", "tools", "function", "parameters", "input_schema", "inputSchema"];
const SCHEMA_KEYS = ["properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"];
const NO_PARAMETERS = { type: "object", properties: {}, additionalProperties: false };

const isContainer = (value) => typeof value === "object" && value !== null;

function unwrap(value, strict) {
  if (Array.isArray(value)) {
    if (value.length !== 1) throw new Error(`The schema box holds a list of ${value.length}. Paste one schema, or one tool.`);
    return unwrap(value[0], strict);
  }
  if (["json_object", "text"].includes(value?.type)) return value;
  if (isContainer(value) && WRAPPER_TYPES.includes(value.type) && !SCHEMA_KEYS.some((name) => name in value)) {
    const inner = WRAPPER_KEYS.map((name) => value[name]).find(isContainer);
    if (inner) return unwrap(inner, value.strict ?? strict);
    if (typeof value.name === "string") return unwrap(NO_PARAMETERS, strict);
  }
  return { type: "json_schema", json_schema: { name: "reply", schema: value, strict } };
}

export function responseFormat(text) {
  if (!text.trim()) return undefined;
  try {
    return unwrap(JSON.parse(text));
  } catch (error) {
    throw error instanceof SyntaxError ? new Error(`The schema is not valid JSON: ${error.message}`) : error;
  }
}
