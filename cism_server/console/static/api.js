// Calls to the server. Paths are relative, so the console also works under a proxy's prefix.

import { stored } from "./storage.js";
import { plainMessage } from "./wording.js";

export const key = stored("key");

export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

// A failure that is not the input's fault, and so is out of date once the server or the key has changed.
export class Unavailable extends Error {
  passing = true;
}

// An answer of the server that is not a success. One that ends a stream has the status 200.
export class Refusal extends Error {
  constructor(status, error) {
    const aboutKey = key.get() ? "That key is wrong." : "This server needs its API key. Enter it above.";
    super(status === 401 ? aboutKey : error?.message ? plainMessage(error) : `The server answered ${status}.`);
    this.status = status;
    this.code = error?.code;
    this.param = error?.param;
    this.passing = ![400, 413].includes(status);
  }
}

// Turns `digits` into a number for a request. JavaScript's own numbers round whole ones above 2^53.
export function exactNumber(digits) {
  if (Number.isSafeInteger(Number(digits))) return Number(digits);
  if (!JSON.rawJSON) throw new Error(`This browser would round ${digits}. Use a smaller number, or a newer browser.`);
  return JSON.rawJSON(digits);
}

// Browsers report any failure of the network as a TypeError, each in words of its own.
const inPlainWords = (message) => (error) => {
  throw error instanceof TypeError ? new Unavailable(message) : error;
};

async function send(path, body, signal) {
  const isForm = body instanceof FormData;
  const headers = isForm ? {} : { "Content-Type": "application/json" };
  // A header holds bytes, and fetch refuses any character that is not one.
  if (key.get()) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key.get()))}`;
  const request = body && { method: "POST", body: isForm ? body : JSON.stringify(body) };
  const response = await fetch(path, { ...request, headers, signal }).catch(inPlainWords("The server cannot be reached."));
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new Refusal(response.status, reply?.error);
}

const CUT_SHORT = "The connection to the server was lost before the reply ended.";

export const call = async (path, body, signal) => (await send(path, body, signal)).json().catch(inPlainWords(CUT_SHORT));

export async function* stream(path, body, signal) {
  const response = await send(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(inPlainWords(CUT_SHORT));
  let rest = "";
  let complete = false;
  for (let piece = await read(); !piece.done; piece = await read()) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    complete ||= lines.includes("data: [DONE]");
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refusal(response.status, chunk.error);
      yield chunk;
    }
  }
  if (!complete) throw new Unavailable(CUT_SHORT);
}
