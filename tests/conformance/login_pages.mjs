// A person on a phone who is refused, or changes their mind. Prints the pages they saw.
// Usage: node login_pages.mjs CHROMIUM URL PATH SCREENSHOT_FOLDER
import { chromium } from "playwright-core";

const [executablePath, url, path, folder] = process.argv.slice(2);

const onlyLoopback = "MAP localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1";
const args = [`--host-resolver-rules=${onlyLoopback}`, "--no-proxy-server"];
const browser = await chromium.launch({ executablePath, args });
const page = await browser.newPage({ viewport: { width: 360, height: 740 }, isMobile: true });
const seen = [];

// Each page is reloaded first, as an impatient person would.
async function look() {
  await page.locator("main h1").waitFor();
  await page.reload();
  await page.screenshot({ path: `${folder}/${seen.length}.png`, fullPage: true });
  seen.push({
    title: await page.title(),
    heading: await page.locator("h1").innerText(),
    text: await page.locator("main").innerText(),
    fits: await page.evaluate(() => document.documentElement.scrollWidth <= 360),
  });
}

async function signInAs(account) {
  await page.locator("[name=account]").fill(account);
  await page.getByRole("button", { name: "Sign in" }).click();
}

const press = (name) => page.getByRole("button", { name }).click();

try {
  await page.goto(url);
  await look();
  if (path === "another account") {
    await press("Allow");
    await signInAs("eve");
    await look();
    // This provider would ask before it lets one browser change accounts.
    await page.context().clearCookies({ domain: "localhost" });
    await page.getByRole("link", { name: "Use another account" }).click();
  } else {
    await press("Deny");
    await page.waitForURL("**/callback?**");
    await look();
    await page.goBack();
    await press("Allow");
  }
  await signInAs("ada");
  await look();
  console.log(JSON.stringify(seen));
} finally {
  await browser.close();
}
