// Signs in through Chromium, steps up, outlasts its token, and prints what it saw.
// Usage: node login_client.mjs v1|v2 URL CHROMIUM [METADATA_URL]
import { once } from "node:events";
import { createServer } from "node:http";
import { chromium } from "playwright-core";

const [version, url, executablePath, clientMetadataUrl] = process.argv.slice(2);
const sdk =
  version === "v1"
    ? {
        ...(await import("@modelcontextprotocol/sdk/client/index.js")),
        ...(await import("@modelcontextprotocol/sdk/client/auth.js")),
        ...(await import("@modelcontextprotocol/sdk/client/streamableHttp.js")),
      }
    : await import("@modelcontextprotocol/client");

const listener = createServer((_, response) => response.end("Done"));
await once(listener.listen(0, "127.0.0.1"), "listening");
const redirectUrl = `http://127.0.0.1:${listener.address().port}/callback`;

const onlyLoopback = "MAP localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1";
const args = [`--host-resolver-rules=${onlyLoopback}`, "--no-proxy-server"];
const browser = await chromium.launch({ executablePath, args });
const page = await browser.newPage({ viewport: { width: 360, height: 740 } });
const consents = [];
const complaints = [];
page.on("console", (message) => {
  if (/Content Security/.test(message.text())) complaints.push(message.text());
});

let answer;
async function signIn(address) {
  await page.goto(address.href);
  consents.push(await page.locator("main").innerText());
  if (await page.evaluate(() => document.documentElement.scrollWidth > innerWidth)) {
    complaints.push("The page is wider than a phone.");
  }
  const path = process.env.SCREENSHOT;
  if (path) await page.screenshot({ path, fullPage: true });
  await page.getByRole("button", { name: "Allow" }).click();
  await page.locator("[name=account]").fill("ada");
  await page.getByRole("button", { name: "Sign in" }).click();
  await page.waitForURL(`${redirectUrl}?**`);
  answer = new URL(page.url()).searchParams;
}

const kept = {};
const authProvider = {
  redirectUrl,
  clientMetadataUrl,
  clientMetadata: {
    client_name: "Desk",
    redirect_uris: [redirectUrl],
    grant_types: ["authorization_code", "refresh_token"],
  },
  clientInformation: () => kept.client,
  saveClientInformation: (client) => void (kept.client = client),
  tokens: () => kept.tokens,
  saveTokens: (tokens) => void (kept.tokens = tokens),
  codeVerifier: () => kept.verifier,
  saveCodeVerifier: (verifier) => void (kept.verifier = verifier),
  discoveryState: () => kept.discovery,
  saveDiscoveryState: (discovery) => void (kept.discovery = discovery),
  redirectToAuthorization: signIn,
};

let client, transport;
async function connect() {
  transport = new sdk.StreamableHTTPClientTransport(new URL(url), { authProvider });
  const options = { versionNegotiation: { mode: "auto" } };
  client = new sdk.Client({ name: "desk", version: "1.0.0" }, options);
  await client.connect(transport);
}

// The SDK sends the person off and throws. Its host brings the answer, and tries again.
async function authorized(step) {
  answer = undefined;
  try {
    return await step();
  } catch (error) {
    if (!answer) throw error;
    await transport.finishAuth(version === "v1" ? answer.get("code") : answer);
    return await step();
  }
}

try {
  await authorized(connect);
  const results = [];
  for (const name of ["whoami", "refund", "whoami", "age", "whoami"]) {
    // The first SDK would step up by refreshing, which cannot add a scope.
    if (version === "v1" && name === "refund") delete kept.tokens.refresh_token;
    const result = await authorized(() => client.callTool({ name, arguments: {} }));
    results.push(result.structuredContent ?? result);
  }
  console.log(JSON.stringify({ consents, complaints, results }));
  await client.close();
} finally {
  await browser.close();
  listener.close();
}
