// Streamed text, shaded by probability, with each token's alternatives on hover or tap.

import { bars } from "./charts.js";
import { $, element } from "./dom.js";

const scores = new WeakMap();

// Chat's list of {token, logprob, top_logprobs}, from either endpoint's shape.
function scoredTokens(logprobs) {
  if (!logprobs?.tokens) return logprobs?.content ?? [];
  return logprobs.tokens.map((token, index) => ({
    token,
    logprob: logprobs.token_logprobs[index],
    top_logprobs: Object.entries(logprobs.top_logprobs[index]).map(([token, logprob]) => ({ token, logprob })),
  }));
}

function shaded(text, score) {
  const span = element("span", { className: "token" }, text);
  span.style.setProperty("--doubt", (1 - Math.exp(score.logprob)) ** 2);
  scores.set(span, score);
  return span;
}

// Returns a function that appends a chunk's text. Scores can come before their text, when a
// character spans tokens; such a character takes the score of its first token.
export function tokenWriter(parent) {
  const waiting = [];
  return (text, logprobs) => {
    waiting.push(...scoredTokens(logprobs));
    while (text && waiting.length && text.startsWith(waiting[0].token)) {
      const score = waiting.shift();
      parent.append(shaded(score.token, score));
      text = text.slice(score.token.length);
    }
    if (text) parent.append(waiting.length ? shaded(text, waiting.splice(0)[0]) : text);
  };
}

function showAlternatives({ target }) {
  const score = scores.get(target);
  const tip = $("alternatives");
  tip.hidden = !score;
  if (!score) return;
  const others = score.top_logprobs.filter(({ token }) => token !== score.token);
  const rows = [score, ...others].map((entry) => ({
    label: entry.token.replaceAll("\n", "↵").replaceAll(" ", "·"),
    value: Math.exp(entry.logprob),
    best: entry === score,
  }));
  rows.sort((a, b) => b.value - a.value);
  tip.replaceChildren(bars(rows, (value) => `${(100 * value).toFixed(1)}%`, 1));
  const { left, top, bottom } = target.getBoundingClientRect();
  const fitsBelow = bottom + tip.offsetHeight + 16 < innerHeight;
  tip.style.left = `${Math.max(8, Math.min(left, innerWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${fitsBelow ? bottom + 8 : top - tip.offsetHeight - 8}px`;
}

addEventListener("pointerover", showAlternatives);
