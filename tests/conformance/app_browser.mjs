// Opens the sales example in Chromium, in both eras, and prints what it saw as JSON.
// Usage: node app_browser.mjs CHROMIUM URL KEY SCREENSHOT
import { once } from "node:events";
import { createServer } from "node:http";
import { build } from "esbuild";
import { chromium } from "playwright-core";

const [executablePath, url, key, screenshot] = process.argv.slice(2);

const bundle = await build({ entryPoints: ["app_host.mjs"], bundle: true, write: false });
const site = createServer((_, response) => {
  response.setHeader("Content-Type", "text/html");
  response.end("<!doctype html><body>");
});
await once(site.listen(0, "127.0.0.1"), "listening");

// No name resolves, so the browser reaches the two loopback servers and nothing else.
const args = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
const browser = await chromium.launch({ executablePath, args });

async function chartOf(frame, year) {
  await frame.getByRole("heading", { name: `Units sold in ${year}` }).waitFor();
  return {
    labels: await frame.locator("data").allTextContents(),
    heights: await frame.locator(".bar").evaluateAll((bars) => bars.map((bar) => bar.offsetHeight)),
    hasNext: await frame.getByRole("button", { name: "Next year" }).isEnabled(),
  };
}

async function visit(mode) {
  const page = await browser.newPage({ viewport: { width: 640, height: 320 } });
  const errors = [];
  const calls = [];
  page.on("pageerror", (error) => errors.push(String(error)));
  page.on("request", (request) => {
    const message = request.postDataJSON();
    if (message?.method === "tools/call") calls.push([message.params.name, message.params.arguments]);
  });
  await page.goto(`http://127.0.0.1:${site.address().port}/`);
  await page.addScriptTag({ content: bundle.outputFiles[0].text });
  const call = { url, key, mode, name: "show_sales", input: { year: 2025 } };
  const host = await page.evaluate((call) => window.showTool(call), call);

  const frame = page.frameLocator("iframe");
  const before = await chartOf(frame, 2025);
  await frame.getByRole("button", { name: "Previous year" }).click();
  const after = await chartOf(frame, 2024);
  await page.screenshot({ path: screenshot });
  const firstCalls = [...calls];

  const complaints = [];
  for (const trouble of [{ input: { year: 2030 } }, { cancels: true }]) {
    await page.evaluate((call) => window.showTool(call), { ...call, ...trouble });
    await frame.getByRole("heading", { name: "No figures" }).waitFor();
    complaints.push(await frame.getByRole("alert").textContent());
    await frame.getByRole("button", { name: "Previous year" }).click();
    await chartOf(frame, trouble.cancels ? 2024 : 2025);
  }
  return { host, before, after, calls: firstCalls, complaints, errors };
}

try {
  console.log(JSON.stringify([await visit("auto"), await visit("legacy")]));
} finally {
  await browser.close();
  site.close();
}
