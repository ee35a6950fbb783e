// Declines to delete b.txt, agrees to delete a.txt, and prints what happened as JSON.
// Usage: node confirm_client.mjs v1|legacy|auto URL KEY, or: node confirm_client.mjs MODE COMMAND ARGS...
const [mode, target, ...rest] = process.argv.slice(2);

const sdk =
  mode === "v1"
    ? {
        ...(await import("@modelcontextprotocol/sdk/client/index.js")),
        ...(await import("@modelcontextprotocol/sdk/client/stdio.js")),
        ...(await import("@modelcontextprotocol/sdk/client/streamableHttp.js")),
        ...(await import("@modelcontextprotocol/sdk/types.js")),
      }
    : {
        ...(await import("@modelcontextprotocol/client")),
        ...(await import("@modelcontextprotocol/client/stdio")),
      };

const transport = target.startsWith("http://")
  ? new sdk.StreamableHTTPClientTransport(new URL(target), {
      requestInit: { headers: { Authorization: `Bearer ${rest[0]}` } },
    })
  : new sdk.StdioClientTransport({ command: target, args: rest, env: process.env });

// The first SDK tells only its transport which version was agreed.
let agreed;
const tell = transport.setProtocolVersion?.bind(transport);
transport.setProtocolVersion = (version) => {
  agreed = version;
  tell?.(version);
};

const client = new sdk.Client(
  { name: "confirm", version: "1.0.0" },
  { capabilities: { elicitation: {} }, ...(mode !== "v1" && { versionNegotiation: { mode } }) },
);
const asked = [];
const errors = [];
client.onerror = (error) => errors.push(String(error));
client.setRequestHandler(mode === "v1" ? sdk.ElicitRequestSchema : "elicitation/create", ({ params }) => {
  asked.push(params.message);
  return params.message.includes("a.txt") ? { action: "accept", content: { reason: "old" } } : { action: "decline" };
});

await client.connect(transport);
await client.listTools();
const results = [];
for (const name of ["b.txt", "a.txt"]) {
  const result = await client.callTool({ name: "delete", arguments: { name } });
  results.push([result.isError ?? false, result.content[0].text]);
}
const version = client.getNegotiatedProtocolVersion?.() ?? agreed;
console.log(JSON.stringify({ version, asked, results, errors }));
await client.close();
