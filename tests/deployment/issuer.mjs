// oidc-provider on loopback. It does discovery, registration, the code flow and the signing. It leaves the login page
// and the token exchange grant to whoever deploys it, so those are written here, with three routes for tests.
//
//   node issuer.mjs NODE_MODULES GATEWAY_ORIGIN

import { createPublicKey, generateKeyPairSync, randomUUID, sign, verify } from "node:crypto";
import { createServer } from "node:http";
import { pathToFileURL } from "node:url";

const [modules, gateway] = process.argv.slice(2);
const { default: Provider, errors } = await import(pathToFileURL(`${modules}/oidc-provider/lib/index.js`));

const EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange";
const GROUPS = { ada: ["engineering"], bo: ["support"], cy: ["engineering", "leads"], dee: ["engineering"] };
const resourceServer = (audience) => ({ audience, scope: "tools", accessTokenFormat: "jwt" });
let provider, handle, key;

function useNewKey() {
  key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey;
  provider = new Provider(origin, {
    jwks: { keys: [{ ...key.export({ format: "jwk" }), kid: randomUUID() }] },
    cookies: { keys: ["for tests"] },
    scopes: ["openid", "offline_access", "tools"],
    clients: [{
      client_id: "gateway",
      client_secret: "the gateway's secret",
      grant_types: ["authorization_code", EXCHANGE],
      redirect_uris: [`${gateway}/approvals`],
    }],
    findAccount: (ctx, accountId) => ({ accountId, claims: () => ({ sub: accountId }) }),
    extraTokenClaims: (ctx, { accountId }) => ({ groups: GROUPS[accountId], email: `${accountId}@example.com` }),
    features: {
      devInteractions: { enabled: false },
      registration: { enabled: true },
      resourceIndicators: { useGrantedResource: () => true, getResourceServerInfo: (ctx, url) => resourceServer(url) },
    },
  });
  provider.registerGrantType(EXCHANGE, exchange, ["subject_token", "subject_token_type", "audience", "resource", "scope"]);
  handle = provider.callback();
}

async function mint(accountId, audience, { seconds = 600, scope = "tools" } = {}) {
  const token = new provider.AccessToken({ accountId, scope, client: await provider.Client.find("gateway"), expiresIn: +seconds });
  token.resourceServer = new provider.ResourceServer(audience, resourceServer(audience));
  return token.save();
}

// A token that the issuer's key has signed, with some claims changed. null removes one.
function amended(token, changes) {
  const [header, payload] = token.split(".");
  const claims = Object.entries({ ...JSON.parse(Buffer.from(payload, "base64url")), ...JSON.parse(changes) });
  const kept = JSON.stringify(Object.fromEntries(claims.filter(([, value]) => value !== null)));
  const signed = `${header}.${Buffer.from(kept).toString("base64url")}`;
  return `${signed}.${sign("sha256", Buffer.from(signed), key).toString("base64url")}`;
}

async function exchange(ctx) {
  const { subject_token, audience, resource } = ctx.oidc.params;
  const [header, payload, signature] = subject_token.split(".");
  const { sub } = JSON.parse(Buffer.from(payload, "base64url"));
  const isOurs = verify("sha256", Buffer.from(`${header}.${payload}`), createPublicKey(key), Buffer.from(signature, "base64url"));
  if (!isOurs || sub === "dee") throw new errors.InvalidGrant();
  const issued_token_type = "urn:ietf:params:oauth:token-type:access_token";
  ctx.body = { access_token: await mint(sub, audience ?? resource), issued_token_type, token_type: "Bearer", expires_in: 600 };
}

async function logIn(request, response, accountId) {
  if (!accountId) return response.setHeader("content-type", "text/html").end('<form><input name="account" aria-label="Account" autofocus></form>');
  const { params } = await provider.interactionDetails(request, response);
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  grant.addResourceScope(params.resource, "tools");
  await provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
}

const server = createServer(async (request, response) => {
  const url = new URL(request.url, origin);
  const query = Object.fromEntries(url.searchParams);
  if (url.pathname === "/test/token") response.end(await mint(query.account, query.audience, query));
  else if (url.pathname === "/test/amend") response.end(amended(query.token, query.changes));
  else if (url.pathname === "/test/rotate") response.end(useNewKey());
  else if (url.pathname.startsWith("/interaction/")) await logIn(request, response, query.account);
  else handle(request, response);
});
await new Promise((listening) => server.listen(0, "127.0.0.1", listening));
const origin = `http://127.0.0.1:${server.address().port}`;
useNewKey();
console.log(origin);
