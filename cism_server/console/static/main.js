// The frame: pages, the API key, the server's health, and the poll that keeps everything current.

import { key, sleep } from "./api.js";
import { $ } from "./dom.js";
import { record } from "./live.js";
import { measuring, refresh, server, setup, useKey, watch } from "./session.js";
import "./measure.js";
import "./models.js";
import "./playground.js";
import "./retrieval.js";
import "./speech.js";

function showPage() {
  const pages = [...document.querySelectorAll("[data-page]")];
  const current = pages.find((page) => `#${page.id}` === location.hash) ?? pages[0];
  for (const page of pages) page.hidden = page !== current;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${current.id}`;
  $("model").hidden = ["retrieval", "speech"].includes(current.id); // which choose their own models
  scrollTo(0, 0);
}

function showHealth({ health, problem, wrongKey }) {
  $("health").textContent = health;
  $("health").classList.toggle("bad", health !== "Ready");
  $("banner").textContent = problem ?? "";
  $("banner").hidden = !problem;
  $("key").ariaInvalid = Boolean(wrongKey);
  $("key-error").hidden = !wrongKey;
  if (setup.key_required || wrongKey || health === "Needs key") $("key-form").hidden = false;
}

// The second click of a double click would repeat the action, or land on a button that has moved there.
function dropSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("click", dropSecondClick, { capture: true });
$("key").value = key.get();
const submitKey = () => useKey($("key").value.trim());
$("key").addEventListener("change", submitKey);
$("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  submitKey();
});
addEventListener("hashchange", showPage);
showPage();
watch(() => ({ health: server.health, problem: server.problem, wrongKey: server.wrongKey }), showHealth);

const sample = () => record(document.hidden ? null : server.stats);
watch(() => Boolean(server.stats), sample);
setInterval(sample, 1000);

for (;;) {
  if (!document.hidden) await refresh();
  await sleep(measuring() || Object.keys(server.loads?.progress ?? {}).length ? 0.3 : 1);
}
