// Two people on phones, each with the official client. They connect a secret and a
// sign-in, and use them. Then one removes hers. Prints what each of them saw.
// Usage: node accounts_browser.mjs CHROMIUM URL SCREENSHOT_FOLDER
import { UnauthorizedError } from "@modelcontextprotocol/sdk/client/auth.js";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { ElicitRequestSchema } from "@modelcontextprotocol/sdk/types.js";
import { chromium } from "playwright-core";

const [executablePath, url, folder] = process.argv.slice(2);
const CALLBACK = "http://127.0.0.1:7777/callback"; // The browser never gets that far.

const onlyLoopback = "MAP localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1";
const args = [`--host-resolver-rules=${onlyLoopback}`, "--no-proxy-server"];
const browser = await chromium.launch({ executablePath, args });

class Person {
  seen = { pages: [], complaints: [] };

  // With `opensPages` the app takes URL questions. Otherwise its model reads a link.
  constructor(name, opensPages) {
    Object.assign(this, { name, opensPages });
  }

  press = (name) => this.page.getByRole("button", { name, exact: true }).first().click();

  async signInAs(account) {
    await this.page.locator("input[name=account]:visible").fill(account);
    await this.press("Sign in");
  }

  async look() {
    const { page, seen } = this;
    await page.locator("main h1").waitFor();
    await page.screenshot({ path: `${folder}/${this.name}${seen.pages.length}.png` });
    seen.pages.push(await page.locator("main").innerText());
    if (await page.evaluate(() => document.documentElement.scrollWidth > 360)) {
      seen.complaints.push(`${page.url()} is too wide`);
    }
  }

  async connectApp() {
    const viewport = { width: 360, height: 740 };
    const page = (this.page = await browser.newPage({ viewport, isMobile: true }));
    const kept = {};
    const authProvider = {
      redirectUrl: CALLBACK,
      clientMetadata: { client_name: "Desk", redirect_uris: [CALLBACK] },
      clientInformation: () => kept.client,
      saveClientInformation: (client) => (kept.client = client),
      tokens: () => kept.tokens,
      saveTokens: (tokens) => (kept.tokens = tokens),
      codeVerifier: () => kept.verifier,
      saveCodeVerifier: (verifier) => (kept.verifier = verifier),
      redirectToAuthorization: async (address) => {
        await page.goto(address.href);
        await this.press("Allow");
        const back = page.waitForEvent("requestfailed", (one) => one.url().startsWith(CALLBACK));
        await this.signInAs(this.name);
        kept.code = new URL((await back).url()).searchParams.get("code");
        await page.waitForURL("chrome-error://**");
      },
    };
    const capabilities = this.opensPages ? { elicitation: { url: {} } } : {};
    const transport = () => new StreamableHTTPClientTransport(new URL(url), { authProvider });
    const newClient = () => new Client({ name: "desk", version: "1" }, { capabilities });
    const first = transport();
    await newClient().connect(first).catch((error) => {
      if (!(error instanceof UnauthorizedError)) throw error;
    });
    await first.finishAuth(kept.code);
    this.client = newClient();
    await this.client.connect(transport());
  }

  call = async (name) => (await this.client.callTool({ name })).content[0].text;

  tools = async () => (await this.client.listTools()).tools.map((tool) => tool.name);

  // Calls the tool that connects a server, and does `finish` on the page that it names.
  async connect(tool, finish) {
    let visited;
    const visit = async (link) => {
      await this.page.goto(link);
      await this.look();
      await finish();
      await this.page.getByRole("status").waitFor();
      await this.page.reload();
      await this.look();
    };
    if (this.opensPages) {
      this.client.setRequestHandler(ElicitRequestSchema, ({ params }) => {
        visited = visit(params.url);
        return { action: "accept" };
      });
    }
    const answer = await this.call(tool);
    await (visited ?? visit(answer.match(/http:\S+/)[0]));
  }

  async connectBoth() {
    await this.connectApp();
    this.seen.before = await this.tools();
    await this.connect("notes_connect", async () => {
      await this.page.getByLabel("NOTES_TOKEN").focus();
      await this.page.keyboard.insertText(`  token-of-${this.name} \n`);
      await this.page.keyboard.press("Enter");
    });
    await this.connect("tracker_connect", async () => {
      await this.press("Sign in");
      await this.signInAs(`${this.name}@tracker`);
    });
    this.seen.after = await this.tools();
  }

  // Twice, since the workers take requests in turn.
  async use() {
    const token = async () => JSON.parse(await this.call("notes_get-env")).TOKEN;
    const account = () => this.call("tracker_whoami");
    this.seen.used = [await token(), await token(), await account(), await account()];
  }
}

try {
  const [ada, grace] = [new Person("ada", true), new Person("grace", false)];
  await ada.connectBoth();
  await grace.connectBoth();
  await grace.use();

  const form = grace.page.locator("form", { hasText: "NOTES_TOKEN" });
  await form.getByRole("button", { name: "Remove" }).click();
  await grace.page.getByText("Removed.").waitFor();
  await grace.look();
  await ada.use();
  const link = (await grace.call("notes_get-env")).match(/http:\S+/)[0];
  await ada.page.goto(link);
  await ada.look();

  console.log(JSON.stringify({ ada: ada.seen, grace: grace.seen }));
  await Promise.all([ada.client.close(), grace.client.close()]);
} finally {
  await browser.close();
}
