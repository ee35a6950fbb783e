// A stdio server on the TypeScript SDK, for tests/gateway/test_node_fleet.py.
import { appendFileSync } from "node:fs";
import { setTimeout } from "node:timers/promises";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StdioServerTransport } from "@modelcontextprotocol/sdk/server/stdio.js";
import { z } from "zod";

const server = new McpServer({ name: "typescript", version: "1.0.0" });
server.registerTool("note", { inputSchema: { id: z.number() } }, async ({ id }) => {
  appendFileSync(process.env.LEDGER, `${id}\n`);
  await setTimeout(10);
  return { content: [{ type: "text", text: `${id} ${process.pid}` }] };
});
await server.connect(new StdioServerTransport());
