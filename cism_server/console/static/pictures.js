// The pictures that wait beside the playground's prompt. They come by paste, by drop or from a file.

import { $, element } from "./dom.js";

let waiting = []; // data: URLs
let changed = () => {};

export const waitingPictures = () => waiting;

export function setPictures(urls) {
  waiting = urls;
  const remover = (url, index) =>
    element(
      "button",
      { type: "button", className: "quiet", ariaLabel: `Remove picture ${index + 1}`, onclick: () => setPictures(waiting.toSpliced(index, 1)) },
      thumbnail(url),
    );
  $("pictures").replaceChildren(...waiting.map(remover));
  changed();
}

export const thumbnail = (src) => element("img", { className: "picture", src, alt: "A picture" });

// A user's content as the API takes it: plain text, or parts if there are pictures.
export function contentOf(text, pictures) {
  if (!pictures.length) return text;
  return [...pictures.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });
}

// `accepts` says whether pictures can be sent now, and `onChange` is called whenever those that wait change.
export function takePictures(accepts, onChange) {
  changed = onChange;
  async function take(event, files) {
    const pictures = [...files].filter((file) => file.type.startsWith("image/"));
    if (!pictures.length || !accepts()) return;
    event.preventDefault();
    const urls = await Promise.all(pictures.map(dataUrl));
    setPictures([...waiting, ...urls]);
  }
  $("prompt").addEventListener("paste", (event) => take(event, event.clipboardData.files));
  $("playground").addEventListener("dragover", (event) => accepts() && event.preventDefault());
  $("playground").addEventListener("drop", (event) => take(event, event.dataTransfer.files));
  $("attach").addEventListener("click", () => $("picture-file").click());
  $("picture-file").addEventListener("change", (event) => take(event, event.target.files).then(() => (event.target.value = "")));
}
