const OpenAI = require("openai");

const parameters = { type: "object", properties: { city: { type: "string" } }, required: ["city"] };
const weather = { name: "weather", description: "The weather in a city.", parameters, function: () => "Dry" };

new OpenAI().chat.completions
  .runTools({
    model: "granite",
    max_tokens: 60,
    stream: true,
    messages: [{ role: "user", content: process.argv[2] }],
    tools: [{ type: "function", function: weather }],
  })
  .finalContent()
  .then(console.log);
