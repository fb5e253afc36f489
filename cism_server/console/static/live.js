// The last minute of throughput, queue and KV use, over all models.

import { trend } from "./charts.js";
import { $, element, hint, number } from "./dom.js";

const LENGTH = 60;
const samples = [];

function tile(title, field, caption, leastTop) {
  const values = samples.map((sample) => sample[field]);
  const now = hint(caption);
  now.prepend(element("strong", {}, number(values.at(-1))));
  const line = trend(values, LENGTH, Math.max(leastTop, ...values));
  return element("section", { className: "card" }, element("h2", {}, title), now, line);
}

// Adds a sample. Without `stats`, the minute starts afresh: old figures must not pass for current ones.
export function record(stats) {
  if (!stats) {
    samples.length = 0;
    $("live").replaceChildren(element("p", { className: "card hint" }, "There are no live figures until the server gives them."));
    return;
  }
  const total = (field) => Object.values(stats.models).reduce((sum, model) => sum + model[field], 0);
  const blocks = total("blocks_total");
  const percent = (field) => blocks && Math.round((1e4 * total(field)) / blocks) / 100;
  const [running, waiting] = [total("running"), total("waiting")];
  samples.push({ rate: total("tokens_per_second"), open: running + waiting, kv: percent("blocks_used") });
  if (samples.length > LENGTH) samples.shift();
  $("live").replaceChildren(
    tile("Throughput", "rate", "tokens/s", 10),
    tile("Queue", "open", `open: ${running} running, ${waiting} waiting`, 4),
    tile("KV cache", "kv", `% in use, ${number(percent("blocks_cached"))}% cached`, 1),
  );
}
