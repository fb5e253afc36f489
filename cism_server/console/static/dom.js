// Everything on the page is built here, from elements and text nodes. No string is parsed as markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const hint = (text) => element("p", { className: "hint" }, text);
export const failure = (text) => element("p", { className: "error", role: "alert" }, text);

export function number(value) {
  const digits = Math.abs(value) >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return value.toLocaleString("en", digits);
}

export function definitions(className, pairs) {
  const pair = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  return element("dl", { className }, ...Object.entries(pairs).map(pair));
}

export function progress(label, fraction) {
  return element("div", {}, hint(label), element("progress", { value: fraction, ariaLabel: label }));
}

// A form's filled-in fields, typed as JSON wants them.
export function fields(form) {
  const filled = [...form.elements].filter((input) => input.name && input.value !== "");
  const value = (input) =>
    input.type === "checkbox" ? input.checked
    : ["number", "range"].includes(input.type) ? input.valueAsNumber
    : input.value.trim();
  return Object.fromEntries(filled.map((input) => [input.name, value(input)]));
}

// Runs `action` when the form is sent, unless it is still running. A failure is shown in `output`.
export function onSubmit(form, output, action) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (form.ariaBusy) return;
    form.ariaBusy = true;
    output.replaceChildren();
    try {
      await action((...nodes) => output.replaceChildren(...nodes));
    } catch (error) {
      output.replaceChildren(failure(error.message));
    } finally {
      form.ariaBusy = null;
    }
  });
}
