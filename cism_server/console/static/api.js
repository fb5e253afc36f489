// Calls to the server. Paths are relative, so the console also works under a proxy's prefix.

export const key = {
  get: () => sessionStorage.getItem("cism-key") ?? "",
  set: (value) => sessionStorage.setItem("cism-key", value),
};

export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

async function send(path, body, signal) {
  const headers = key.get() ? { Authorization: `Bearer ${key.get()}` } : {};
  const request = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(path, { ...request, headers: { ...headers, "Content-Type": "application/json" }, signal });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `The server answered ${response.status}.`);
}

export const call = async (path, body) => (await send(path, body)).json();

export async function* stream(path, body, signal) {
  const response = await send(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let complete = false;
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    complete ||= lines.includes("data: [DONE]");
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  if (!complete) throw new Error("The connection closed before the reply ended.");
}

// Resolves when the model is serving with these settings.
export async function load(settings, onProgress) {
  const { model, status } = await call("v1/models/load", settings);
  if (status === "ready") return;
  for (;;) {
    const { loading, progress } = await call("v1/models/loading");
    if (!Object.hasOwn(loading, model)) return;
    if (loading[model] !== "loading") throw new Error(`Loading ${model} ${loading[model]}`);
    onProgress(progress[model]);
    await sleep(0.25);
  }
}
