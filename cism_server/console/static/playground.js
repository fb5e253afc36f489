import { call, sleep, stream } from "./api.js";
import { $, element, failure, fields, number } from "./dom.js";
import { changes, chosenModel, models, setup } from "./session.js";
import { tokenWriter } from "./tokens.js";

const MODES = {
  chat: {
    path: "v1/chat/completions",
    placeholder: "Send a message",
    examples: ["Why is the sky blue?", "Write a haiku about a processor", "Reverse a list in Python"],
  },
  completion: {
    path: "v1/completions",
    placeholder: "Start a text for the model to continue",
    examples: ["Once upon a time", "def fibonacci(n):", "The three largest oceans are"],
  },
};

let history = [];
let lastRequest = null;
let running = null; // the AbortController of the reply in progress

const mode = () => document.querySelector("[name=mode]:checked").value;

function messages(text) {
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  return [...system, ...history, { role: "user", content: text }];
}

function responseFormat() {
  if (!$("schema").value.trim()) return undefined;
  try {
    return { type: "json_schema", json_schema: { name: "reply", schema: JSON.parse($("schema").value) } };
  } catch (error) {
    throw new Error(`The schema is not valid JSON: ${error.message}`);
  }
}

function request(text) {
  const chat = mode() === "chat";
  return {
    model: chosenModel().id,
    ...(chat ? { messages: messages(text) } : { prompt: text }),
    ...fields($("sampling")),
    ...($("colour").checked && (chat ? { logprobs: true, top_logprobs: 5 } : { logprobs: 5 })),
    response_format: responseFormat(),
    stream: true,
    stream_options: { include_usage: true },
  };
}

// Changes the transcript, and follows its end unless the reader has scrolled away.
function following(change) {
  const view = $("transcript");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 60;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

// Streams the reply into its two elements, and returns a line about how it ended.
async function receive(body, thoughts, answer) {
  const write = tokenWriter(answer);
  const start = performance.now();
  const notes = [];
  for (const id of ["rate", "first-token", "token-count"]) $(id).textContent = "–";
  for await (const chunk of stream(MODES[mode()].path, body, running.signal)) {
    const [choice] = chunk.choices;
    if (chunk.cism_completion_tokens) {
      if ($("first-token").textContent === "–") $("first-token").textContent = `${number(performance.now() - start)} ms`;
      $("token-count").textContent = number(chunk.cism_completion_tokens);
      $("rate").textContent = number(chunk.cism_tokens_per_second ?? 0);
    }
    following(() => {
      if (choice?.delta?.reasoning_content) thoughts.append(choice.delta.reasoning_content);
      if (choice) write(choice.text ?? choice.delta.content ?? "", choice.logprobs);
    });
    if (choice?.finish_reason === "length") notes.push("reached the token limit");
    if (chunk.usage) {
      const { prompt_tokens, prompt_tokens_details, completion_tokens } = chunk.usage;
      notes.unshift(`${prompt_tokens} tokens in (${prompt_tokens_details.cached_tokens} cached), ${completion_tokens} out`);
    }
  }
  return notes.join(" · ");
}

async function send() {
  const text = $("prompt").value;
  if (running || !text.trim()) return;
  const chat = mode() === "chat";
  const [thoughts, answer] = ["thoughts", "answer"].map((className) => element("span", { className }));
  const footer = element("footer", { className: "hint" });
  const turn = element("div", { className: "turn reply", ariaBusy: true }, thoughts, answer, footer);
  if (chat) $("transcript").append(element("div", { className: "turn user" }, text));
  else turn.prepend(element("span", { className: "given" }, text));
  $("transcript").append(turn);
  $("transcript").scrollTop = $("transcript").scrollHeight;
  $("prompt").value = "";

  setRunning(new AbortController());
  let ending;
  try {
    lastRequest = request(text);
    ending = await receive(lastRequest, thoughts, answer);
  } catch (error) {
    ending = running.signal.aborted ? "Stopped" : failure(error.message);
  }
  following(() => footer.append(ending));
  turn.ariaBusy = false;
  setRunning(null);
  if (!turn.isConnected) return; // cleared meanwhile
  if (!answer.textContent) $("prompt").value ||= text;
  else if (chat) history.push({ role: "user", content: text }, { role: "assistant", content: answer.textContent });
  countTokens();
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

let latestCount = 0;

async function countTokens() {
  const turn = ++latestCount;
  await sleep(0.25);
  if (turn !== latestCount || !models.length) return;
  const text = $("prompt").value;
  const prompt = mode() === "chat" ? { messages: messages(text) } : { text };
  const size = await call("v1/tokenize", { model: chosenModel().id, ...prompt }).catch((error) => ({ error }));
  if (turn !== latestCount) return;
  $("context").textContent = size.error?.message ?? `${number(size.count)} of ${number(size.context_length)} tokens`;
  $("context").classList.toggle("error", !size.fits_context);
  $("context-meter").value = size.error ? 0 : size.count / size.context_length;
}

function curl(body) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl -N ${quoted(new URL(MODES[mode()].path, location.href).href)}`,
    ...(setup.key_required ? ['-H "Authorization: Bearer $CISM_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${quoted(JSON.stringify(body, null, 2))}`,
  ].join(" \\\n  ");
}

// The request that Send would make, or the last one made if nothing is typed.
async function copyCurl() {
  try {
    const text = $("prompt").value;
    $("curl").textContent = curl(text || !lastRequest ? request(text) : lastRequest);
    // Browsers offer no clipboard to a page that came over plain HTTP from another machine.
    const copied = await navigator.clipboard?.writeText($("curl").textContent).then(() => true, () => false);
    $("curl-title").textContent = copied ? "Copied" : "Copy this command";
  } catch (error) {
    $("curl-title").textContent = "There is no request to copy";
    $("curl").textContent = error.message;
  }
  $("curl-dialog").showModal();
}

function reset() {
  running?.abort();
  history = [];
  lastRequest = null;
  const { placeholder, examples } = MODES[mode()];
  const example = (text) => element("button", { onclick: () => (($("prompt").value = text), send()) }, text);
  $("examples").replaceChildren(...examples.map(example));
  $("transcript").replaceChildren();
  $("prompt").placeholder = placeholder;
  $("system-field").hidden = mode() !== "chat";
  countTokens();
}

function showSliders() {
  for (const shown of $("sampling").querySelectorAll(".slider b")) shown.textContent = shown.nextElementSibling.value;
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
for (const id of ["prompt", "system"]) $(id).addEventListener("input", countTokens);
for (const radio of document.getElementsByName("mode")) radio.addEventListener("change", reset);
changes.addEventListener("change", countTokens);
$("sampling").addEventListener("input", showSliders);
$("stop").addEventListener("click", () => running.abort());
$("clear").addEventListener("click", reset);
$("copy-curl").addEventListener("click", copyCurl);
showSliders();
reset();
