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
    Stays: model.on_demand ? "until idle" : "until unloaded",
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
const lastLoad = stored("load"); // the model that the form last loaded
const namedModel = () => server.models.find(({ id }) => id === form.elements.model.value.trim());

// Says what a field that is left empty means.
function showDefaults() {
  const model = namedModel();
  form.elements.precision.options[0].text = model ? `keep ${model.precision}` : "default";
  form.elements.revision.placeholder = model ? "keep" : "main";
  form.elements.threads.placeholder = model ? `keep ${model.threads}` : "default";
}

// A button that calls a route. A refusal is shown below the form.
function action(text, path, model) {
  async function onclick() {
    try {
      $("load-refusal").replaceChildren();
      await call(path, { model });
      await refresh();
    } catch (error) {
      $("load-refusal").replaceChildren(failure(error.message));
      $("load-refusal").scrollIntoView({ block: "nearest" });
    }
  }
  return element("button", { onclick, ariaLabel: `${text} ${model}` }, text);
}

function libraryRow({ id, precision, architecture, capabilities, loading }) {
  const about = architecture ? [architecture, capabilities?.join(", ")].filter(Boolean).join(" · ") : "It cannot be opened. Load it to see why.";
  const load = Object.assign(action("Load", "v1/models/load", id), { disabled: loading });
  const name = element("div", {}, element("strong", {}, id), hint(about));
  return element("li", { className: "row" }, name, element("span", { className: "pill" }, precision), load);
}

function showLibrary(models) {
  $("library").hidden = !models.length;
  $("library-models").replaceChildren(...models.map(libraryRow));
}

function showMemory([promised, budget]) {
  if (!budget) return $("memory").replaceChildren();
  const text = `Models may use ${number(promised)} MB of the memory budget's ${number(budget)} MB.`;
  $("memory").replaceChildren(element("div", {}, hint(text), element("meter", { max: budget, value: promised, ariaLabel: "Memory budget" })));
}

function loadStatus() {
  const underWay = Object.entries(server.loads?.progress ?? {});
  const failed = Object.entries(server.loads?.loading ?? {}).filter(([, status]) => status !== "loading");
  const busy = Object.hasOwn(server.loads?.loading ?? {}, lastLoad.get());
  const model = !busy && server.models.find(({ id }) => id === lastLoad.get());
  return { underWay, failed, ready: model && label(model) };
}

function showLoads({ underWay, failed, ready }) {
  $("loads").replaceChildren(
    ...underWay.map(([name, { stage, fraction }]) => progress(`${name}: ${stage}`, fraction)),
    ...failed.map(([name, status]) =>
      element("div", { className: "row" }, failure(`Loading ${name} ${status}`), action("Dismiss", "v1/models/loading/dismiss", name)),
    ),
    ...(ready ? [hint(`${ready} is ready.`)] : []),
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
watch(loadStatus, showLoads);
watch(() => [server.stats?.memory_promised_mb, server.stats?.memory_budget_mb], showMemory);
watch(() => server.library.map((model) => ({ ...model, loading: Object.hasOwn(server.loads.progress, model.id) })), showLibrary);
watch(
  () => server.models,
  (models) => {
    $("model-cards").replaceChildren(...models.map(card));
    $("loaded-names").replaceChildren(...models.map(({ id }) => new Option(id)));
    showDefaults();
  },
);
