import { call, sleep, stream } from "./api.js";
import { $, element, failure, fields, number } from "./dom.js";
import { responseFormat } from "./schema.js";
import { chosen, label, requireModel, server, setup, watch } from "./session.js";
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

// `running` is the AbortController of the reply in progress, and `figures` are the latest reply's.
const newConversation = () => ({ turns: [], history: [], lastRequest: null, running: null, figures: {} });
const conversations = { chat: newConversation(), completion: newConversation() };

const mode = () => document.querySelector("[name=mode]:checked").value;
const current = () => conversations[mode()];

function messages(text) {
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  return [...system, ...conversations.chat.history, { role: "user", content: text }];
}

function request(text) {
  const chat = mode() === "chat";
  return {
    model: requireModel().id,
    ...(chat ? { messages: messages(text) } : { prompt: text }),
    ...fields($("sampling")),
    ...($("colour").checked && (chat ? { logprobs: true, top_logprobs: 5 } : { logprobs: 5 })),
    response_format: responseFormat($("schema").value),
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

// Streams a reply into the parts of its turn, and returns notes on how it ended.
async function receive(path, conversation, { thoughts, answer, warnings }) {
  const write = tokenWriter(answer);
  const start = performance.now();
  const notes = [];
  for await (const chunk of stream(path, conversation.lastRequest, conversation.running.signal)) {
    const [choice] = chunk.choices;
    if (chunk.cism_completion_tokens) {
      conversation.figures["first-token"] ??= `${number(performance.now() - start)} ms`;
      conversation.figures["token-count"] = number(chunk.cism_completion_tokens);
      conversation.figures.rate = number(chunk.cism_tokens_per_second ?? 0);
      showFigures();
    }
    following(() => {
      if (choice?.delta?.reasoning_content) thoughts.append(choice.delta.reasoning_content);
      if (choice) write(choice.text ?? choice.delta.content ?? "", choice.logprobs);
      if (chunk.cism_warnings) warnings.replaceChildren(...chunk.cism_warnings.map((text) => element("li", {}, text)));
    });
    if (choice?.finish_reason === "length") notes.push("reached the token limit");
    if (chunk.usage) {
      const { prompt_tokens, prompt_tokens_details, completion_tokens } = chunk.usage;
      notes.unshift(`${prompt_tokens} tokens in (${prompt_tokens_details.cached_tokens} cached), ${completion_tokens} out`);
    }
  }
  return notes;
}

async function send() {
  const text = $("prompt").value;
  const conversation = current();
  if (conversation.running || !text.trim()) return;
  const chat = mode() === "chat";
  const [thoughts, answer] = ["thoughts", "answer"].map((className) => element("span", { className }));
  const warnings = element("ul", { className: "warnings", ariaLabel: "Warnings" });
  const model = chosen() ? label(chosen()) : "";
  const footer = element("footer", { className: "hint" }, model);
  const turn = element("div", { className: "turn reply", ariaBusy: true }, thoughts, answer, warnings, footer);
  const added = chat ? [element("div", { className: "turn user" }, text), turn] : [turn];
  if (!chat) turn.prepend(element("span", { className: "given" }, text));
  conversation.turns.push(...added);
  conversation.running = new AbortController();
  conversation.figures = { "figures-model": model };
  $("transcript").append(...added);
  $("prompt").value = "";
  showControls();
  $("transcript").scrollTop = $("transcript").scrollHeight;

  let ending;
  try {
    conversation.lastRequest = request(text);
    const notes = await receive(MODES[mode()].path, conversation, { thoughts, answer, warnings });
    ending = notes.map((note) => ` · ${note}`).join("");
  } catch (error) {
    ending = conversation.running.signal.aborted ? " · stopped" : failure(error.message);
  }
  following(() => footer.append(ending));
  turn.ariaBusy = false;
  conversation.running = null;
  showControls();
  if (!answer.textContent && conversation === current()) $("prompt").value ||= text;
  if (answer.textContent && chat) {
    conversation.history.push({ role: "user", content: text }, { role: "assistant", content: answer.textContent });
  }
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
  const prompt = mode() === "chat" ? { messages: messages(text) } : { text };
  const size = await call("v1/tokenize", { model: chosen().id, ...prompt }).catch((error) => ({ error }));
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
    const { lastRequest } = current();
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

function clear() {
  current().running?.abort();
  conversations[mode()] = newConversation();
  showConversation();
}

function showConversation() {
  const { placeholder, examples } = MODES[mode()];
  const example = (text) => element("button", { onclick: () => (($("prompt").value = text), send()) }, text);
  $("examples").replaceChildren(...examples.map(example));
  $("transcript").replaceChildren(...current().turns);
  $("transcript").scrollTop = $("transcript").scrollHeight;
  $("prompt").placeholder = placeholder;
  $("system-field").hidden = mode() !== "chat";
  showControls();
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
for (const radio of document.getElementsByName("mode")) radio.addEventListener("change", showConversation);
watch(chosen, countTokens);
watch(
  () => Boolean(server.stats),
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
