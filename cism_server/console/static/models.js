import { call, load } from "./api.js";
import { $, definitions, element, failure, fields, hint, number, onSubmit, progress } from "./dom.js";
import { changes, models, refreshModels, setup } from "./session.js";

const KEEP_WARM_SECONDS = 1;

function card(model) {
  const locked = model.page_lock_bytes > 0;
  const warm = model.keep_warm > 0;
  const note = element("div", {}, locked ? hint(`${number(model.page_lock_bytes / 2 ** 20)} MB are locked in memory.`) : "");

  function button(label, action, body, properties) {
    async function onclick() {
      try {
        const reply = await call(`v1/models/${action}`, { model: model.id, ...body });
        if (reply.page_lock_error) throw new Error(reply.page_lock_error);
        await refreshModels();
      } catch (error) {
        note.replaceChildren(failure(error.message));
      }
    }
    return element("button", { onclick, ...properties }, label);
  }

  const buttons = [
    button("Lock pages", "runtime", { lock_pages: !locked }, { ariaPressed: locked }),
    button("Keep warm", "runtime", { keep_warm: warm ? 0 : KEEP_WARM_SECONDS }, { ariaPressed: warm }),
    button("Unload", "unload", {}, { className: "danger" }),
  ];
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
    element("div", {}, element("div", { className: "row" }, ...buttons), note),
  );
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
changes.addEventListener("change", () => $("model-cards").replaceChildren(...models.map(card)));
