// Does as a model would with a long call, for a client that declares nothing and gives
// up on a request after two seconds. Prints what happened as JSON.
// Usage: node long_call_client.mjs v1|legacy|auto COMMAND ARGS...
const [mode, command, ...args] = process.argv.slice(2);

const sdk =
  mode === "v1"
    ? {
        ...(await import("@modelcontextprotocol/sdk/client/index.js")),
        ...(await import("@modelcontextprotocol/sdk/client/stdio.js")),
      }
    : {
        ...(await import("@modelcontextprotocol/client")),
        ...(await import("@modelcontextprotocol/client/stdio")),
      };

const client = new sdk.Client(
  { name: "long call", version: "1.0.0" },
  { capabilities: {}, ...(mode !== "v1" && { versionNegotiation: { mode } }) },
);
await client.connect(new sdk.StdioClientTransport({ command, args, env: process.env }));
await client.listTools(); // The client then holds results to the output schema.

const options = { timeout: 2000 };
const call = (params) => (mode === "v1" ? client.callTool(params, undefined, options) : client.callTool(params, options));

let result = await call({ name: "build", arguments: { seconds: 2.2 } });
let waits = 0;
while (result.isError) {
  const [, name, id] = result.content[0].text.match(/call (\w+)\(id="(\w+)"\)/);
  result = await call({ name, arguments: { id } });
  waits += 1;
}
console.log(JSON.stringify({ result: result.structuredContent, waited: waits > 0 }));
await client.close();
