// A real OpenID provider on loopback, where anyone may sign in under any name.
// Usage: node login_provider.mjs PORT CLIENT_ID SECRET CALLBACK...
import { generateKeyPairSync } from "node:crypto";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const [port, client_id, client_secret, ...redirect_uris] = process.argv.slice(2);
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
const grant_types = ["authorization_code", "refresh_token", "client_credentials"];

const provider = new Provider(`http://localhost:${port}`, {
  clients: [{ client_id, client_secret, redirect_uris, grant_types }],
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  pkce: { required: () => true },
  rotateRefreshToken: true,
  features: {
    devInteractions: { enabled: false },
    clientCredentials: { enabled: true },
    introspection: { enabled: true },
    revocation: { enabled: true },
    resourceIndicators: {
      getResourceServerInfo: (_, resource) => ({
        scope: "read",
        accessTokenFormat: resource.includes("opaque") ? "opaque" : "jwt",
      }),
    },
  },
});

async function interact(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  if (request.method === "GET") {
    response.setHeader("content-type", "text/html");
    const fields = '<input name="account"><button>Sign in</button>';
    return response.end(`<form method="post">${fields}</form>`);
  }
  const accountId = new URLSearchParams(await text(request)).get("account");
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  const result = { login: { accountId }, consent: { grantId: await grant.save() } };
  await provider.interactionFinished(request, response, result);
}

const serve = provider.callback();
createServer((request, response) =>
  (request.url.startsWith("/interaction/") ? interact : serve)(request, response),
).listen(port, "127.0.0.1", () => console.log("listening"));
