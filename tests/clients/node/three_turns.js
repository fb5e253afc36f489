// A chat through the Vercel AI SDK's default provider, which refers to its earlier replies by their ids.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText } from "ai";

const model = createOpenAI({ baseURL: process.argv[2], apiKey: "unused", fetch: recording })("granite");
const messages = [], replies = [], bodies = [];

function recording(url, options) {
  bodies.push(JSON.parse(options.body));
  return fetch(url, options);
}

for (const content of ["My name is Ada. Say hello.", "What is the capital of France?", "What is my name?"]) {
  messages.push({ role: "user", content });
  const result = await generateText({ model, messages, maxOutputTokens: 40 });
  messages.push(...result.response.messages);
  replies.push(result.text);
}
console.log(JSON.stringify({ replies, input: bodies.at(-1).input }));
