// The benchmark's tools on the TypeScript SDK. Schemas are built once, since HTTP makes a server per request.
import { setTimeout } from "node:timers/promises";
import { McpServer, createMcpHandler } from "@modelcontextprotocol/server";
import { serveStdio } from "@modelcontextprotocol/server/stdio";
import { z } from "zod";

const { PORT, BENCH_TOOLS, BENCH_UPSTREAM } = process.env;
const plain = (text) => ({ content: [{ type: "text", text }] });
const typed = (result) => ({ ...plain(JSON.stringify(result)), structuredContent: { result } });
const schemas = (input, result) => ({ inputSchema: z.object(input), outputSchema: result && z.object({ result }) });

const tags = z.array(z.string());
const pair = schemas({ a: z.int(), b: z.int() }, z.int());
const add = async ({ a, b }) => typed(a + b);
const records = ({ text, tags, limit }) =>
  Array.from({ length: limit }, (_, id) => ({ id, title: `${text} ${id}`, score: id + 0.5, tags }));

const tools = [
  ["add", pair, add],
  ["add_sync", pair, ({ a, b }) => typed(a + b)],
  [
    "search",
    schemas(
      { query: z.object({ text: z.string(), tags, limit: z.int() }) },
      z.array(z.object({ id: z.int(), title: z.string(), score: z.number(), tags })),
    ),
    async ({ query }) => typed(records(query)),
  ],
  ["text", schemas({ size: z.int() }), async ({ size }) => plain("x".repeat(size))],
  ["sleep", schemas({ seconds: z.number() }), ({ seconds }) => setTimeout(seconds * 1000, plain("awake"))],
  [
    "fetch",
    schemas({ item: z.int() }, z.int()),
    async ({ item }) => typed((await (await fetch(`${BENCH_UPSTREAM}/${item}`)).json()).id),
  ],
];
while (tools.length < BENCH_TOOLS) tools.push([`extra_${tools.length}`, pair, add]);

function build() {
  const server = new McpServer({ name: "bench", version: "1.0.0" });
  for (const tool of tools) server.registerTool(...tool);
  return server;
}

if (PORT) {
  const { createServer } = await import("node:http");
  const { toNodeHandler } = await import("@modelcontextprotocol/node");
  createServer(toNodeHandler(createMcpHandler(build, { responseMode: "json" }))).listen(PORT, "127.0.0.1");
} else {
  serveStdio(build);
}
