import { call, key, sleep, stream } from "./api.js";
import { $, element, number } from "./dom.js";
import { fields } from "./forms.js";
import { contentOf, setPictures, takePictures, waitingPictures } from "./pictures.js";
import { readSchema } from "./schema.js";
import { chosen, label, requireModel, server, setup, watch } from "./session.js";
import { keep, stored, storedJson } from "./storage.js";
import { tokenSplitter } from "./tokens.js";
import { Turn } from "./turn.js";

const NEAR_END_PIXELS = 60; // a reader who is this near to the end of the transcript is following it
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

const saved = storedJson("conversations");
const savedMode = stored("mode");

// `running` is the AbortController of the reply in progress, and `figures` are the latest reply's.
// `lastRequest` is JSON text, in which a large seed stays exact.
function newConversation({ turns = [], lastRequest = null, figures = {} } = {}) {
  return { turns: turns.map((record) => new Turn(record)), lastRequest, figures, running: null };
}

const conversations = { chat: newConversation(saved.get()?.chat), completion: newConversation(saved.get()?.completion) };

// Says whether the browser had room. The tokens' scores are most of the size, so they are given up first.
const save = () => saved.set(conversations) || saved.set(conversations, (name, value) => (name === "score" ? undefined : value));

const mode = () => document.querySelector("[name=mode]:checked").value;
const current = () => conversations[mode()];
const takesPictures = () => mode() === "chat" && Boolean(chosen()?.capabilities.includes("vision"));
const indented = (body) => JSON.stringify(body, null, 2);

function messages(text, pictures) {
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  return [...system, ...conversations.chat.turns.flatMap((turn) => turn.messages()), { role: "user", content: contentOf(text, pictures) }];
}

function request(text, pictures = waitingPictures()) {
  const chat = mode() === "chat";
  const { format, warnings } = readSchema($("schema").value);
  const body = {
    model: requireModel().id,
    ...(chat ? { messages: messages(text, pictures) } : { prompt: text }),
    ...fields($("sampling")),
    ...($("colour").checked && (chat ? { logprobs: true, top_logprobs: 5 } : { logprobs: 5 })),
    response_format: format,
    stream: true,
    stream_options: { include_usage: true },
  };
  return { body, warnings };
}

function scrollToEnd() {
  $("transcript").scrollTop = $("transcript").scrollHeight;
}

// Changes the transcript, and follows its end unless the reader has scrolled away.
function following(change) {
  const view = $("transcript");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < NEAR_END_PIXELS;
  change();
  if (atEnd) scrollToEnd();
}

// Streams a reply into its turn, and returns notes on how it ended.
async function receive(chunks, turn, figures) {
  const split = tokenSplitter();
  const start = performance.now();
  const notes = [];
  for await (const chunk of chunks) {
    const [choice] = chunk.choices;
    if (chunk.cism_completion_tokens) {
      figures["first-token"] ??= `${number(performance.now() - start)} ms`;
      figures["token-count"] = number(chunk.cism_completion_tokens);
      figures.rate = number(chunk.cism_tokens_per_second ?? 0);
      showFigures();
    }
    following(() => {
      if (choice) turn.write(choice.delta?.reasoning_content ?? "", split(choice.text ?? choice.delta.content ?? "", choice.logprobs));
      if (chunk.cism_warnings) turn.warn(chunk.cism_warnings);
    });
    if (choice?.finish_reason === "length") notes.push("reached the token limit");
    if (chunk.usage) {
      const { prompt_tokens, prompt_tokens_details, completion_tokens } = chunk.usage;
      notes.unshift(`${prompt_tokens} tokens in (${prompt_tokens_details.cached_tokens} cached), ${completion_tokens} out`);
    }
  }
  return notes;
}

function setPrompt(text) {
  $("prompt").value = text;
  $("prompt").dispatchEvent(new Event("input"));
}

async function send() {
  const text = $("prompt").value;
  const conversation = current();
  const pictures = mode() === "chat" ? waitingPictures() : [];
  if (conversation.running || !(text.trim() || pictures.length)) return;
  const model = chosen() ? label(chosen()) : "";
  const turn = new Turn({ chat: mode() === "chat", prompt: text, pictures, model });
  const { signal } = (conversation.running = new AbortController());
  turn.begin();
  conversation.turns.push(turn);
  conversation.figures = { "figures-model": model };
  $("transcript").append(...turn.nodes);
  setPrompt("");
  if (pictures.length) setPictures([]);
  showControls();
  scrollToEnd();

  let notes = ["stopped"];
  let error = null;
  try {
    const { body, warnings } = request(text, pictures);
    turn.warn(warnings);
    conversation.lastRequest = indented(body);
    notes = await receive(stream(MODES[mode()].path, body, signal), turn, conversation.figures);
  } catch (thrown) {
    if (!signal.aborted) error = thrown;
  }
  conversation.running = null;
  showControls();
  if (!turn.answer && conversation === current() && !$("prompt").value) {
    setPrompt(text);
    if (pictures.length) setPictures([...pictures, ...waitingPictures()]);
  }
  if (error) turn.fail(error);
  else following(() => turn.end(notes));
  save();
  countTokens();
}

function showFigures() {
  const { figures } = current();
  for (const id of ["rate", "first-token", "token-count"]) $(id).textContent = figures[id] ?? "–";
  $("figures-model").textContent = figures["figures-model"] ?? "";
}

// Stop has a place of its own, so that the second click of a double click cannot land on it.
function showControls() {
  $("send").disabled = Boolean(current().running);
  $("attach").hidden = !takesPictures();
  $("stop").hidden = !current().running;
  showFigures();
}

let latestCount = 0;

async function countTokens() {
  const turn = ++latestCount;
  await sleep(0.25);
  if (turn !== latestCount) return;
  // Counting tokens would load a model that is not loaded.
  if (!chosen()?.loaded) {
    $("context").textContent = "";
    $("context-meter").value = 0;
    return;
  }
  const text = $("prompt").value;
  const prompt = mode() === "chat" ? { messages: messages(text, waitingPictures()) } : { text };
  const size = await call("v1/tokenize", { model: chosen().id, ...prompt }).catch((error) => ({ error }));
  if (turn !== latestCount) return;
  // An outage has the banner, and a message here would outlast it.
  const problem = size.error?.passing ? "" : size.error?.message;
  $("context").textContent = problem ?? `${number(size.count)} of ${number(size.context_length)} tokens`;
  $("context").classList.toggle("error", !size.fits_context);
  $("context-meter").value = size.error ? 0 : size.count / size.context_length;
}

function curl(json) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl -N ${quoted(new URL(MODES[mode()].path, location.href).href)}`,
    ...(setup.key_required || key.get() ? ['-H "Authorization: Bearer $CISM_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${quoted(json)}`,
  ].join(" \\\n  ");
}

// The request that Send would make, or the last one made if nothing is typed.
async function copyCurl() {
  try {
    const text = $("prompt").value;
    const { lastRequest } = current();
    $("curl").textContent = curl(text || !lastRequest ? indented(request(text).body) : lastRequest);
    // Browsers offer no clipboard to a page that came over plain HTTP from another machine.
    const copied = await navigator.clipboard?.writeText($("curl").textContent).then(() => true, () => false);
    $("curl-title").textContent = copied ? "Copied" : "Copy this command";
  } catch (error) {
    $("curl-title").textContent = "There is no request to copy";
    $("curl").textContent = error.message;
  }
  $("curl-dialog").showModal();
}

function clear() {
  current().running?.abort();
  conversations[mode()] = newConversation();
  save();
  showConversation();
}

function showConversation() {
  const { placeholder, examples } = MODES[mode()];
  const example = (text) => element("button", { onclick: () => (($("prompt").value = text), send()) }, text);
  $("examples").replaceChildren(...examples.map(example));
  $("transcript").replaceChildren(...current().turns.flatMap((turn) => turn.nodes));
  scrollToEnd();
  savedMode.set(mode());
  $("prompt").placeholder = placeholder;
  $("system-field").hidden = mode() !== "chat";
  showControls();
  countTokens();
}

function showSliders() {
  for (const shown of $("sampling").querySelectorAll(".slider b")) shown.textContent = shown.nextElementSibling.value;
}

keep($("prompt"), ...$("sampling").elements);
for (const radio of document.getElementsByName("mode")) radio.checked ||= radio.value === savedMode.get();
addEventListener("beforeunload", (event) => {
  if (!save()) return event.preventDefault(); // the browser then asks whether to leave
  // Left to the browser, a reply under way would end as if the connection had been lost.
  for (const { running } of Object.values(conversations)) running?.abort();
});
document.addEventListener("visibilitychange", save); // phones give no beforeunload
// The transcript has no height while its page is hidden, and loses some to the banner and to a long prompt.
let lastHeight = 0;
new ResizeObserver(() => {
  const { scrollHeight, scrollTop, clientHeight } = $("transcript");
  if (!lastHeight || scrollHeight - scrollTop - lastHeight < NEAR_END_PIXELS) scrollToEnd();
  lastHeight = clientHeight;
}).observe($("transcript"));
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
for (const radio of document.getElementsByName("mode")) radio.addEventListener("change", showConversation);
watch(chosen, countTokens);
watch(takesPictures, showControls);
takePictures(() => mode() === "chat", countTokens);
watch(
  () => Boolean(server.stats) || server.health === "Connecting",
  (answering) => {
    if (answering) return;
    for (const conversation of Object.values(conversations)) conversation.figures = {};
    showFigures();
  },
);
$("sampling").addEventListener("input", showSliders);
$("stop").addEventListener("click", () => current().running.abort());
$("clear").addEventListener("click", clear);
$("copy-curl").addEventListener("click", copyCurl);
showSliders();
showConversation();
