// Asks a question through each dialect with Vercel's AI SDK, and prints what happened as JSON.
// The SDK's telemetry is off unless a program turns it on.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [baseURL, name, question, weather] = process.argv.slice(2);
const openai = createOpenAI({ baseURL, apiKey: "unused" });
const anthropic = createAnthropic({ baseURL, apiKey: "unused" });
const models = { chat: openai.chat(name), responses: openai(name), messages: anthropic(name) };

async function ask(run, model) {
  const cities = [];
  const get_weather = tool({
    description: "Returns the weather in a city.",
    inputSchema: z.object({ city: z.string() }),
    execute: async ({ city }) => {
      cities.push(city);
      return weather;
    },
  });
  const options = { model, prompt: question, tools: { get_weather }, stopWhen: stepCountIs(3) };
  const result = await run(options);
  return { text: await result.text, cities };
}

const results = {};
await Promise.all(
  Object.entries(models).map(async ([dialect, model]) => {
    results[dialect] = await Promise.all([ask(generateText, model), ask(streamText, model)]);
  }),
);

// In a second turn, the SDK refers to the first answer by its id, unless `store` is false.
const greet = { model: models.responses, maxOutputTokens: 16 };
const hello = { role: "user", content: "Hello" };
const first = await generateText({ ...greet, messages: [hello] });
const messages = [hello, ...first.response.messages, hello];
const refusal = await generateText({ ...greet, messages }).catch((error) => error.message);
const providerOptions = { openai: { store: false } };
const second = await generateText({ ...greet, messages, providerOptions });

console.log(JSON.stringify({ results, refusal, secondAnswer: second.text }));
