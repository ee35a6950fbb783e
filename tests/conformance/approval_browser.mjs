// Answers three approval pages in Chromium, on a phone's screen and by keyboard alone.
// Prints what it saw as JSON, and leaves screenshots in FOLDER.
// Usage: node approval_browser.mjs CHROMIUM FOLDER TO_APPROVE TO_DENY TO_FILL_IN
import { once } from "node:events";
import { createServer } from "node:http";
import { chromium } from "playwright-core";

const [executablePath, folder, toApprove, toDeny, toFillIn] = process.argv.slice(2);

// Another site, which frames a page and posts a yes to it.
const other = createServer((_, response) => {
  response.setHeader("Content-Type", "text/html");
  response.end(`<!doctype html><iframe src="${toDeny}"></iframe>
    <form method="post" action="${toDeny}">
    <button name="arbormcp.decision" value="approve">Win</button></form>`);
});
await once(other.listen(0, "127.0.0.1"), "listening");

// No name resolves, so the browser reaches loopback and nothing else.
const args = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
const browser = await chromium.launch({ executablePath, args });
const phone = { viewport: { width: 320, height: 568 }, isMobile: true, locale: "en-US" };
const page = await browser.newPage(phone);
const seen = { tooWide: [], dialogs: [] };
page.on("dialog", (dialog) => seen.dialogs.push(dialog.message()) && dialog.dismiss());

async function look(name) {
  await page.screenshot({ path: `${folder}/${name}.png`, fullPage: true });
  if (await page.evaluate(() => document.documentElement.scrollWidth > 320)) seen.tooWide.push(name);
  return page.locator("main").innerText();
}

async function tabTo(locator) {
  for (let presses = 0; presses < 40; presses++) {
    await page.keyboard.press("Tab");
    if (await locator.evaluate((one) => one === document.activeElement)) return;
  }
  throw new Error(`The keyboard does not reach ${locator}`);
}

async function press(name) {
  await tabTo(page.getByRole("button", { name }));
  await Promise.all([page.waitForEvent("load"), page.keyboard.press("Enter")]);
}

async function type(label, text) {
  await tabTo(page.getByLabel(label));
  await page.keyboard.type(text);
}

try {
  await page.goto(toApprove);
  // A key that was meant for another window must not answer.
  await page.keyboard.press("Enter");
  await page.keyboard.press("Space");
  seen.question = await look("question");
  await press("Approve");
  seen.approved = await look("approved");

  await page.goto(`http://127.0.0.1:${other.address().port}/`);
  seen.framedButtons = await page.frameLocator("iframe").getByRole("button", { name: "Approve" }).count();
  await press("Win");
  seen.forged = await page.locator("body").innerText();
  await page.goto(toDeny);
  await press("Deny");
  seen.denied = await look("denied");

  await page.goto(toFillIn);
  await look("form");
  await type("Your name", "Zoë");
  await type("code", "london");
  await type("guests", "3");
  await type("day", "03012027");
  await type("room", "s");
  await type("cot", " ");
  await press("Approve");
  seen.refused = await look("refused");
  await type("code", "LON");
  await press("Approve");
  seen.filled = await look("filled");
  console.log(JSON.stringify(seen));
} finally {
  await browser.close();
  other.close();
}
