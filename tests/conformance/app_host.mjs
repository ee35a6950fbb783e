// Runs in the browser: a small host, made of the official client and the official Apps bridge.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import {
  AppBridge,
  PostMessageTransport,
  RESOURCE_MIME_TYPE,
  getToolUiResourceUri,
  isToolVisibilityAppOnly,
} from "@modelcontextprotocol/ext-apps/app-bridge";

// The bridge applies no policy, so this is what a host applies to a page that declares none.
const STRICT_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'";

// Calls a tool and shows its page. Gives what the host learned on the way.
window.showTool = async ({ url, key, mode, name, input, cancels }) => {
  const host = { name: "host", version: "1.0.0" };
  const extensions = { "io.modelcontextprotocol/ui": { mimeTypes: [RESOURCE_MIME_TYPE] } };
  const client = new Client(host, { capabilities: { extensions }, versionNegotiation: { mode } });
  const requestInit = { headers: { Authorization: `Bearer ${key}` } };
  await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit }));

  const { tools } = await client.listTools();
  const uri = getToolUiResourceUri(tools.find((tool) => tool.name === name));
  const [page] = (await client.readResource({ uri })).contents;
  const result = await client.callTool({ name, arguments: input });

  const frame = document.createElement("iframe");
  frame.sandbox = "allow-scripts";
  frame.csp = STRICT_POLICY;
  frame.style = "width: 100%; border: 0";
  document.body.replaceChildren(frame);

  const bridge = new AppBridge(client, host, { serverTools: {} });
  bridge.onsizechange = ({ height }) => (frame.style.height = `${height}px`);
  bridge.oninitialized = async () => {
    await bridge.sendToolInput({ arguments: input });
    if (cancels) await bridge.sendToolCancelled({});
    else await bridge.sendToolResult(result);
  };
  await bridge.connect(new PostMessageTransport(frame.contentWindow, frame.contentWindow));
  frame.srcdoc = page.text;

  return {
    version: client.getNegotiatedProtocolVersion(),
    declared: "io.modelcontextprotocol/ui" in (client.getServerCapabilities().extensions ?? {}),
    isPage: page.mimeType === RESOURCE_MIME_TYPE,
    policy: page._meta?.ui?.csp ?? null,
    forTheModel: tools.filter((tool) => !isToolVisibilityAppOnly(tool)).map((tool) => tool.name),
    text: result.content[0].text,
  };
};
