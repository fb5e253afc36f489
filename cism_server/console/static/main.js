// The frame: pages, the API key, and the poll that keeps everything current.

import { call, key, sleep } from "./api.js";
import { $ } from "./dom.js";
import { record } from "./live.js";
import { refreshModels, setup } from "./session.js";
import "./measure.js";
import "./models.js";
import "./playground.js";

function showPage() {
  const pages = [...document.querySelectorAll("[data-page]")];
  const current = pages.find((page) => `#${page.id}` === location.hash) ?? pages[0];
  for (const page of pages) page.hidden = page !== current;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${current.id}`;
  scrollTo(0, 0);
}

async function poll() {
  const health = await fetch("ready").then((reply) => (reply.ok ? "Ready" : "Not ready"), () => "Offline");
  $("health").textContent = health;
  $("health").classList.toggle("bad", health !== "Ready");
  let problem = "";
  try {
    if (health === "Offline") throw new Error("The server cannot be reached.");
    if (setup.key_required && !key.get()) throw new Error("This server needs its API key. Enter it above.");
    await refreshModels();
    record(await call("v1/stats"));
  } catch (error) {
    problem = error.message;
  }
  $("banner").textContent = problem;
  $("banner").hidden = !problem;
}

$("key").value = key.get();
$("key-form").addEventListener("submit", (event) => event.preventDefault());
$("key").addEventListener("change", () => {
  key.set($("key").value.trim());
  poll();
});
addEventListener("hashchange", showPage);
showPage();

for (;;) {
  if (!document.hidden) await poll();
  await sleep(1);
}
