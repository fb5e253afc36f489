import { call } from "./api.js";
import { bars, charts, ranking } from "./charts.js";
import { $, definitions, element, failure, fields, hint, number, onSubmit, progress } from "./dom.js";
import { label, measuring, refresh, requireModel, server, watch } from "./session.js";

const subject = (text) => element("p", { className: "subject" }, text);
const machine = ({ kernel, threads }) => `${kernel} · ${threads} ${threads === 1 ? "thread" : "threads"}`;

// The chosen model as it is now. Another client may have reloaded it since the last poll.
async function currentModel() {
  await refresh();
  return requireModel();
}

// Wires up the card of a measurement that the server runs in the background.
function background(name, path, options, draw) {
  const [form, refusal, cancel] = ["form", "refusal", "cancel"].map((part) => $(`${name}-${part}`));
  onSubmit(form, refusal, async () => {
    await call(path, { model: requireModel().id, ...options() });
    await refresh();
  });
  onSubmit(cancel, refusal, async () => {
    await call(`${path}/cancel`, {});
    await refresh();
  });
  watch(
    () => server[name],
    (job) => {
      const running = job?.status === "running";
      form.querySelector("button").disabled = running;
      cancel.hidden = !running;
      cancel.firstElementChild.replaceChildren(running ? progress(`${job.model} · ${job.progress.stage}`, job.progress.fraction) : "");
      $(name).replaceChildren(
        ...(job?.result ? draw(job.result) : []),
        ...(job?.status === "failed" ? [failure(`The ${name} of ${job.model} failed. ${job.error}`)] : []),
        ...(job?.status === "cancelled" ? [hint(`The ${name} of ${job.model} was cancelled.`)] : []),
      );
    },
  );
  watch(measuring, (running) => running || refusal.replaceChildren());
}

function drawShootout({ model, entrants, failures }) {
  const problems = Object.entries(failures).map(([precision, reason]) => failure(`${model} · ${precision}: ${reason}`));
  if (!entrants.length) return problems;
  const name = ({ precision, act_precision }) => (act_precision === "fp32" && precision !== "fp32" ? `${precision}, fp32 activations` : precision);
  const column = (field) => entrants.map((entrant) => [name(entrant), entrant[field]]);
  return [
    subject(`${model} · ${machine(entrants[0])}`),
    charts(
      ranking("Speed, tokens/s", column("decode_tokens_per_second"), Math.max),
      ranking("Size, MB", column("weight_mb"), Math.min),
      ranking("Perplexity", column("perplexity"), Math.min),
    ),
    ...problems,
  ];
}

function drawBenchmark(result) {
  const sweeps = Map.groupBy(result.trials, (trial) => trial.sweep);
  const chart = ([sweep, trials]) => {
    const speeds = trials.map((trial) => [trial.setting, trial.decode_tokens_per_second]);
    return ranking(`Decoding by ${sweep}, tokens/s`, speeds, Math.max);
  };
  const measured = subject(`${result.model} · ${result.precision} · ${machine(result)}`);
  return [measured, charts(...[...sweeps].map(chart)), ...result.notes.map(hint)];
}

background("shootout", "v1/bench/shootout", () => ({ text: $("scored-text").value }), drawShootout);
background("benchmark", "v1/bench/auto", () => fields($("benchmark-form")), drawBenchmark);

onSubmit($("perplexity-form"), $("perplexity"), async (show) => {
  show(hint("Scoring…"));
  const model = await currentModel();
  const { perplexity, nll, tokens } = await call("v1/nll", { model: model.id, text: $("scored-text").value });
  const figures = { perplexity: number(perplexity), "nats a token": number(nll), tokens: number(tokens) };
  show(subject(label(model)), definitions("figures", figures));
});

onSubmit($("residency-form"), $("residency"), async (show) => {
  show(hint("Probing…"));
  const model = await currentModel();
  const report = await call("v1/cache/report", { model: model.id });
  show(
    subject(label(model)),
    definitions("figures", {
      "tokens/s": number(report.decode_tokens_per_second),
      weights: `${number(report.weight_bytes / 2 ** 20)} MB`,
      "warm to cold": `${number(report.warm_to_cold_ratio)}×`,
    }),
    bars(
      [
        { label: "Warm scan", value: report.warm_scan_gbps },
        { label: "Cold scan", value: report.cold_scan_gbps },
        { label: "Decoding", value: report.decode_effective_gbps, best: true },
      ],
      (value) => `${number(value)} GB/s`,
    ),
    element("p", {}, `${report.residency} ${report.decode_bottleneck}`),
  );
});
