// Writes down a recording: a file, or what the microphone hears.

import { stream } from "./api.js";
import { $, element, failure, hint, number } from "./dom.js";
import { label, modelsFor, noModel, offer, watch } from "./session.js";
import { stored } from "./storage.js";

const LACK = "No loaded model transcribes. Load one, such as openai/whisper-base, under Models.";

const form = $("speech-form");
const { model: select, language, translate, file } = form.elements;
const choice = stored("speech-model");
let running = null; // ends the request that is under way
let recorder = null;

const clock = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
const show = (...children) => $("heard").replaceChildren(...children);

function chosenModel() {
  const model = modelsFor("transcription").find(({ id }) => id === select.value);
  if (!model) throw noModel(LACK);
  return model;
}

async function transcribe(recording) {
  running?.abort();
  const own = (running = new AbortController());
  const lines = element("ol", { className: "spoken" });
  const status = hint("Transcribing…");
  show(lines, status);
  $("speech-stop").hidden = false;
  try {
    const model = chosenModel();
    if (!recording) throw new Error("Choose a recording, or record one.");
    const body = new FormData();
    for (const [name, value] of Object.entries({ model: model.id, language: language.value.trim(), stream: true, file: recording })) body.set(name, value);
    const start = performance.now();
    for await (const event of stream(`v1/audio/${translate.checked ? "translations" : "transcriptions"}`, body, own.signal)) {
      if (event.delta) lines.append(element("li", {}, element("small", { className: "hint" }, clock(event.start)), element("span", {}, event.delta.trim())));
    }
    status.textContent = lines.children.length ? `${label(model)} · ${number((performance.now() - start) / 1000)} s` : "No speech was heard.";
  } catch (error) {
    status.replaceWith(own.signal.aborted ? hint("Stopped.") : failure(error.message));
  }
  if (running === own) $("speech-stop").hidden = true;
}

async function record() {
  if (recorder) return recorder.stop();
  $("speech-record").disabled = true;
  try {
    chosenModel();
    if (!navigator.mediaDevices) throw new Error("A browser offers its microphone only to localhost, or over HTTPS.");
    const microphone = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
      throw new Error(`The microphone cannot be used: ${error.message}`);
    });
    const pieces = [];
    recorder = new MediaRecorder(microphone);
    recorder.ondataavailable = ({ data }) => pieces.push(data);
    recorder.onstop = () => {
      for (const track of microphone.getTracks()) track.stop();
      // It becomes the chosen file, so that a failure loses nothing and it can be sent again.
      const chosen = new DataTransfer();
      chosen.items.add(new File(pieces, "microphone", { type: recorder.mimeType }));
      file.files = chosen.files;
      recorder = null;
      $("speech-record").textContent = "Record";
      transcribe(file.files[0]);
    };
    recorder.start();
    $("speech-record").textContent = "End recording";
    show(hint("Listening…"));
  } catch (error) {
    show(failure(error.message));
  }
  $("speech-record").disabled = false;
}

select.addEventListener("input", () => choice.set(select.value));
watch(
  () => modelsFor("transcription").map(label),
  () => offer(select, modelsFor("transcription"), choice.get()),
);
form.addEventListener("submit", (event) => {
  event.preventDefault();
  transcribe(file.files[0]);
});
$("speech-record").addEventListener("click", record);
$("speech-stop").addEventListener("click", () => running?.abort());
addEventListener("hashchange", () => recorder?.stop()); // no other page shows that the microphone is on
