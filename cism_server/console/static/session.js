// What the pages share: the loaded models, and which of them is chosen.

import { call } from "./api.js";
import { $ } from "./dom.js";

export const setup = await call("console/setup.json");
export const changes = new EventTarget();
export let models = [];

export function chosenModel() {
  const model = models.find(({ id }) => id === $("model").value);
  if (!model) throw new Error("No model is available. Check the API key, or load one under Models.");
  return model;
}

export async function refreshModels() {
  const { data } = await call("v1/models");
  if (JSON.stringify(data) === JSON.stringify(models)) return;
  models = data;
  const chosen = $("model").value;
  const option = ({ id, precision }) => new Option(`${id} · ${precision}`, id, false, id === chosen);
  $("model").replaceChildren(...models.map(option));
  changes.dispatchEvent(new Event("change"));
}

$("model").addEventListener("change", () => changes.dispatchEvent(new Event("change")));
