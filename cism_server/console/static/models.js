import { call, stored } from "./api.js";
import { $, definitions, element, failure, fields, hint, number, onSubmit, progress } from "./dom.js";
import { label, refresh, server, setup, watch } from "./session.js";

const KEEP_WARM_SECONDS = 1;

function card(model) {
  const locked = model.page_lock_bytes > 0;
  const warm = model.keep_warm > 0;
  const note = element("div", {}, locked ? hint(`${number(model.page_lock_bytes / 2 ** 20)} MB are locked in memory.`) : "");

  function button(text, action, body, properties) {
    async function onclick() {
      try {
        const reply = await call(`v1/models/${action}`, { model: model.id, ...body });
        if (reply.page_lock_error) throw new Error(reply.page_lock_error);
        await refresh();
      } catch (error) {
        note.replaceChildren(failure(error.message));
      }
    }
    return element("button", { onclick, ...properties }, text);
  }

  const buttons = [
    button("Lock pages", "runtime", { lock_pages: !locked }, { ariaPressed: locked }),
    button("Keep warm", "runtime", { keep_warm: warm ? 0 : KEEP_WARM_SECONDS }, { ariaPressed: warm }),
    button("Unload", "unload", {}, { className: "danger" }),
  ];
  const facts = {
    "Can do": model.capabilities.join(", "),
    Weights: `${number(model.weight_mb)} MB`,
    Context: `${number(model.context_length)} tokens`,
    Architecture: model.architecture,
    Activations: model.act_precision,
    "KV cache": model.kv_precision,
    Kernel: model.kernel,
    Threads: model.threads,
  };
  const title = element("div", {}, element("h2", {}, model.id), hint(model.quantization));
  return element(
    "section",
    { className: "card model", ariaLabel: model.id },
    element("div", { className: "heading" }, title, element("span", { className: "pill" }, model.precision)),
    definitions("facts", facts),
    element("div", {}, element("div", { className: "row" }, ...buttons), note),
  );
}

const form = $("load-form");
const lastLoad = stored("load"); // the model whose outcome is shown: the server remembers older failures too
const namedModel = () => server.models.find(({ id }) => id === form.elements.model.value.trim());

// Says what a field that is left empty means.
function showDefaults() {
  const model = namedModel();
  form.elements.precision.options[0].text = model ? `keep ${model.precision}` : "default";
  form.elements.revision.placeholder = model ? "keep" : "main";
  form.elements.threads.placeholder = model ? `keep ${model.threads}` : "default";
}

function loadStatus() {
  if (!server.loads) return {};
  const [underWay] = Object.entries(server.loads.progress);
  const name = underWay?.[0] ?? lastLoad.get();
  const failed = !underWay && Object.hasOwn(server.loads.loading, name) && server.loads.loading[name];
  const model = server.models.find(({ id }) => id === name);
  return { name, stage: underWay?.[1], failed, ready: model && label(model) };
}

function showLoad({ name, stage, failed, ready }) {
  if (stage) lastLoad.set(name);
  $("loads").replaceChildren(
    stage ? progress(`${name}: ${stage.stage}`, stage.fraction)
    : failed ? failure(`Loading ${name} ${failed}`)
    : ready ? hint(`${ready} is ready.`)
    : "",
  );
}

form.elements.precision.append(...setup.precisions.map((name) => new Option(name, name)));
form.addEventListener("input", showDefaults);
onSubmit(form, $("load-refusal"), async () => {
  const settings = fields(form);
  // The route resets the activations with a new precision. They can stay unless either one is fp32.
  const present = namedModel();
  if (present && settings.precision && ![present.precision, settings.precision].includes("fp32")) {
    settings.act_precision = present.act_precision;
  }
  lastLoad.set((await call("v1/models/load", settings)).model);
  await refresh();
});
watch(loadStatus, showLoad);
watch(
  () => server.models,
  (models) => {
    $("model-cards").replaceChildren(...models.map(card));
    $("loaded-names").replaceChildren(...models.map(({ id }) => new Option(id)));
    showDefaults();
  },
);
