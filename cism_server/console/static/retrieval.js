// Orders texts for a query: by the cosine of their embeddings, and by a reranker's scores.

import { call } from "./api.js";
import { $, element, fields, hint, number, onSubmit } from "./dom.js";
import { label, modelsFor, noModel, offer, watch } from "./session.js";

const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
const cosine = (a, b) => dot(a, b) / (Math.sqrt(dot(a, a) * dot(b, b)) || 1);

async function compare(model, query, documents, { prompts }) {
  const embed = (input, type) => call("v1/embeddings", { model, input, input_type: prompts ? type : null });
  const replies = [await embed(query, "query"), await embed(documents, "document")];
  const [[wanted], vectors] = replies.map(({ data }) => data.map(({ embedding }) => embedding));
  const scores = vectors.map((vector, index) => ({ index, score: cosine(wanted, vector) }));
  return { replies, scores: scores.sort((a, b) => b.score - a.score) };
}

async function rank(model, query, documents) {
  const reply = await call("v1/rerank", { model, query, documents, return_documents: false });
  return { replies: [reply], scores: reply.results.map(({ index, relevance_score }) => ({ index, score: relevance_score })) };
}

function scored(text, score) {
  const figure = element("data", { value: score }, score.toFixed(3));
  return element("li", {}, element("span", {}, text), figure, element("meter", { value: score, ariaHidden: true }));
}

// Wires up the card of one way to score. `lack` says that no loaded model has the capability.
function scorer(name, capability, lack, score) {
  const form = $(`${name}-form`);
  const select = form.elements.model;
  watch(
    () => modelsFor(capability).map(label),
    () => offer(select, modelsFor(capability), select.value),
  );
  onSubmit(form, $(name), async (show) => {
    const model = modelsFor(capability).find(({ id }) => id === select.value);
    if (!model) throw noModel(lack);
    const query = $("query").value.trim();
    const documents = $("documents").value.split("\n").filter((line) => line.trim());
    if (!query || !documents.length) throw new Error("Enter a query, and at least one document.");
    show(hint("Scoring…"));
    const start = performance.now();
    const { replies, scores } = await score(model.id, query, documents, fields(form));
    const tokens = replies.reduce((sum, { usage }) => sum + usage.prompt_tokens, 0);
    const warnings = replies.flatMap((reply) => reply.cism_warnings ?? []);
    show(
      element("ol", { className: "scored" }, ...scores.map(({ index, score }) => scored(documents[index], score))),
      element("ul", { className: "warnings", ariaLabel: "Warnings" }, ...warnings.map((text) => element("li", {}, text))),
      hint(`${label(model)} · ${number(tokens)} tokens in ${number(performance.now() - start)} ms`),
    );
  });
}

scorer("similarity", "embedding", "No loaded model embeds. Load one, such as sentence-transformers/all-MiniLM-L6-v2, under Models.", compare);
scorer("ranking", "rerank", "No loaded model reranks. Load one, such as cross-encoder/ms-marco-MiniLM-L6-v2, under Models.", rank);
