import { call, load } from "./api.js";
import { $, definitions, element, failure, fields, hint, number, onSubmit, progress } from "./dom.js";
import { changes, models, refreshModels, setup } from "./session.js";

const KEEP_WARM_SECONDS = 1;

function card(model) {
  const note = element("div", {});
  const button = (label, action, className = "") => {
    const onclick = () => action().catch((error) => note.replaceChildren(failure(error.message)));
    return element("button", { className, onclick }, label);
  };
  const isOn = (toggle) => toggle.ariaPressed === "true";

  async function tune(change) {
    const state = await call("v1/models/runtime", { model: model.id, ...change });
    lock.ariaPressed = state.page_lock_bytes > 0;
    warm.ariaPressed = state.keep_warm_active;
    note.replaceChildren();
    if (state.page_lock_bytes) note.append(hint(`${number(state.page_lock_bytes / 2 ** 20)} MB are locked in memory.`));
    if (state.page_lock_error) note.append(failure(state.page_lock_error));
  }

  const lock = button("Lock pages", () => tune({ lock_pages: !isOn(lock) }));
  const warm = button("Keep warm", () => tune({ keep_warm: isOn(warm) ? 0 : KEEP_WARM_SECONDS }));
  const unload = button("Unload", () => call("v1/models/unload", { model: model.id }).then(refreshModels), "danger");
  tune({}).catch((error) => note.replaceChildren(hint(error.message)));

  const facts = {
    Weights: `${number(model.weight_mb)} MB`,
    Context: `${number(model.context_length)} tokens`,
    Architecture: model.architecture,
    Activations: model.act_precision,
    Kernel: model.kernel,
    Threads: model.threads,
  };
  const title = element("div", {}, element("h2", {}, model.id), hint(model.quantization));
  return element(
    "section",
    { className: "card model", ariaLabel: model.id },
    element("div", { className: "heading" }, title, element("span", { className: "pill" }, model.precision)),
    definitions("facts", facts),
    element("div", {}, element("div", { className: "row" }, lock, warm, unload), note),
  );
}

function showCards() {
  if (location.hash === "#models") $("model-cards").replaceChildren(...models.map(card));
}

const form = $("load-form");
form.elements.precision.append(...setup.precisions.map((name) => new Option(name, name, false, name === "int8")));
onSubmit(form, $("loads"), async (show) => {
  const settings = fields(form);
  show(progress(settings.model, 0));
  await load(settings, ({ stage, fraction }) => show(progress(`${settings.model}: ${stage}`, fraction)));
  await refreshModels();
  show();
});
changes.addEventListener("change", showCards);
addEventListener("hashchange", showCards);
