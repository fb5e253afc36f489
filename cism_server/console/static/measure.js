import { call, load, sleep } from "./api.js";
import { bars, charts, ranking } from "./charts.js";
import { $, definitions, element, failure, fields, hint, number, onSubmit, progress } from "./dom.js";
import { chosenModel, models, refreshModels, setup } from "./session.js";

const score = (model, text) => call("v1/nll", { model, text });

async function measurePrecision(model, text) {
  const { perplexity } = await score(model, text); // first, so that the timed run finds the weights in memory
  const sample = { prompt: "Once upon a time", max_tokens: 64, temperature: 0, ignore_eos: true, spec_k: 0 };
  const { timings } = await call("v1/completions", { model, ...sample });
  await refreshModels();
  const { precision, weight_mb } = models.find(({ id }) => id === model);
  return { precision, speed: timings.tokens_per_second, size: weight_mb, perplexity };
}

function shootoutCharts(results) {
  const column = (field) => results.map((result) => [result.precision, result[field]]);
  return charts(
    ranking("Speed, tokens/s", column("speed"), Math.max),
    ranking("Size, MB", column("size"), Math.min),
    ranking("Perplexity", column("perplexity"), Math.min),
  );
}

onSubmit($("shootout-form"), $("shootout"), async (show) => {
  const { id: model, precision: original, act_precision } = chosenModel();
  const text = $("scored-text").value;
  await score(model, text); // a text that cannot be scored stops the run before the model is touched
  const results = [];
  const failures = [];
  const update = (...status) => show(...(results.length ? [shootoutCharts(results)] : []), ...failures, ...status);
  const report = (label) => ({ stage, fraction }) => update(progress(`${label}: ${stage}`, fraction));

  const warn = (event) => event.preventDefault(); // leaving now would strand the model at another precision
  addEventListener("beforeunload", warn);
  for (const precision of setup.precisions) {
    try {
      await load({ model, precision }, report(precision));
      report(precision)({ stage: "measuring", fraction: 1 });
      results.push(await measurePrecision(model, text));
    } catch (error) {
      failures.push(failure(`${precision}: ${error.message}`));
    }
  }
  try {
    await load({ model, precision: original, act_precision }, report(`Back to ${original}`));
    await refreshModels();
    update(hint(`${model} is back at ${original}.`));
  } catch (error) {
    update(failure(`${model} could not be put back at ${original}. ${error.message}`));
  }
  removeEventListener("beforeunload", warn);
});

onSubmit($("perplexity-form"), $("perplexity"), async (show) => {
  show(hint("Scoring…"));
  const { perplexity, nll, tokens } = await score(chosenModel().id, $("scored-text").value);
  show(definitions("figures", { perplexity: number(perplexity), "nats a token": number(nll), tokens: number(tokens) }));
});

onSubmit($("residency-form"), $("residency"), async (show) => {
  show(hint("Probing…"));
  const report = await call("v1/cache/report", { model: chosenModel().id });
  show(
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

onSubmit($("bench-form"), $("bench"), async (show) => {
  let job = await call("v1/bench/auto", { model: chosenModel().id, ...fields($("bench-form")) });
  for (; job.status === "running"; job = await call("v1/bench/auto")) {
    show(progress(job.progress.stage, job.progress.fraction));
    await sleep(0.5);
  }
  if (job.error) throw new Error(job.error);
  const sweeps = Map.groupBy(job.result.trials, (trial) => trial.sweep);
  const chart = ([sweep, trials]) => {
    const speeds = trials.map((trial) => [trial.setting, trial.decode_tokens_per_second]);
    return ranking(`Decoding by ${sweep}, tokens/s`, speeds, Math.max);
  };
  show(charts(...[...sweeps].map(chart)), ...job.result.notes.map(hint));
});
