// Everything that an agent wrote goes into the page through textContent. The token is sent as a header and never kept
// in a cookie, so no other origin can act with it.

const POLL_MS = 1500;
const ARMING_MS = 600; // a button that has just moved under the pointer must not take a click meant for another
const $ = (id) => document.getElementById(id);
const cards = new Map();
const answered = new Set();
let failure = "";

function say(text) {
  $("status").textContent = text;
}

async function api(path, body) {
  const headers = { "content-type": "application/json" };
  if (sessionStorage.token) headers.authorization = `Bearer ${sessionStorage.token}`;
  const response = await fetch(`approvals/${path}`, { headers, ...(body && { method: "POST", body: JSON.stringify(body) }) });
  const value = await response.json();
  if (!response.ok) throw Object.assign(new Error(value.error.message), { status: response.status });
  return value;
}

function showSignIn(message) {
  sessionStorage.removeItem("token");
  render({ approvals: [] });
  $("sign-in").hidden = false;
  $("account").hidden = $("empty").hidden = true;
  say(message);
}

async function refresh() {
  const token = sessionStorage.token;
  if (!token) return;
  try {
    const listing = await api("pending");
    if (token !== sessionStorage.token) return;
    const arriving = !$("sign-in").hidden;
    $("sign-in").hidden = true;
    $("account").hidden = false;
    $("name").textContent = listing.principal;
    render(listing);
    if (arriving) $("title").focus();
    if (arriving || failure) say((failure = ""));
  } catch (error) {
    if (error.status === 401 || error.status === 403) showSignIn(error.message);
    else say((failure = `The list may be out of date: ${error.message}`));
  }
}

function render({ approvals }) {
  const waiting = new Map(approvals.filter(({ id }) => !answered.has(id)).map((each) => [each.id, each]));
  for (const id of cards.keys()) if (!waiting.has(id)) remove(id);
  for (const [id, approval] of waiting) if (!cards.has(id)) cards.set(id, $("list").appendChild(card(approval)));
  $("empty").hidden = cards.size > 0;
  document.title = `${cards.size ? `(${cards.size}) ` : ""}Approvals · capgraph`;
}

function remove(id) {
  const item = cards.get(id);
  if (!item) return;
  for (let later = item.nextElementSibling; later; later = later.nextElementSibling) later.movedAt = performance.now();
  if (item.contains(document.activeElement)) {
    ((item.nextElementSibling ?? item.previousElementSibling)?.firstElementChild ?? $("title")).focus();
  }
  item.remove();
  cards.delete(id);
  $("empty").hidden = cards.size > 0;
}

function card(approval) {
  const item = $("card").content.firstElementChild.cloneNode(true);
  const field = (name) => item.querySelector(`[data-field=${name}]`);
  const expires = new Date(approval.expires * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const who = approval.account ?? approval.principal ?? "A local user";
  item.firstElementChild.ariaLabel = `${who}: ${approval.tool}`;
  field("principal").textContent = who;
  field("tool").textContent = approval.tool;
  field("meta").textContent = `${approval.account ? `${approval.principal} ` : ""}as agent ${approval.agent} · expires ${expires} · ${approval.id}`;
  field("input").textContent = approval.input_text;
  field("preview").textContent = approval.preview;
  item.querySelector("[data-part=preview]").hidden = !approval.preview;
  item.querySelector("[data-part=own]").hidden = approval.may_allow;
  approval.reasons.forEach((reason, index) => {
    const line = field("reasons").appendChild(document.createElement("li"));
    line.textContent = reason.startsWith(`${approval.tool}: `) ? reason.slice(approval.tool.length + 2) : reason;
    if (approval.sources[index]) line.appendChild(document.createElement("small")).textContent = approval.sources[index];
  });
  for (const button of item.querySelectorAll("[data-answer]")) {
    button.disabled = button.dataset.answer === "allow" && !approval.may_allow;
    button.onclick = (event) => {
      if (event.detail && performance.now() - item.movedAt < ARMING_MS) return;
      answer(approval, button.dataset.answer, field("message").value);
    };
  }
  return item;
}

async function answer({ id, tool }, verb, message) {
  if (answered.has(id)) return;
  answered.add(id);
  try {
    await api(`${id}/${verb}`, { message: message || null });
    say(`${verb === "allow" ? "Allowed" : "Denied"} ${tool}.`);
    remove(id);
  } catch (error) {
    answered.delete(id);
    say(error.message);
  }
  await refresh();
}

// Signing in at the issuer: the authorization code flow with PKCE. The gateway makes the request for the token.

const base64url = (bytes) => btoa(String.fromCharCode(...new Uint8Array(bytes))).replace(/=+$/, "").replaceAll("+", "-").replaceAll("/", "_");
const random = () => base64url(crypto.getRandomValues(new Uint8Array(32)));

async function goToIssuer(address) {
  const url = new URL(address);
  const digest = await crypto.subtle.digest("SHA-256", new TextEncoder().encode((sessionStorage.verifier = random())));
  url.searchParams.set("state", (sessionStorage.state = random()));
  url.searchParams.set("code_challenge", base64url(digest));
  url.searchParams.set("code_challenge_method", "S256");
  location.assign(url);
}

async function returnFromIssuer(query) {
  const { state, verifier } = sessionStorage;
  sessionStorage.removeItem("state");
  history.replaceState(null, "", location.pathname);
  if (query.get("state") !== state) throw new Error("That sign-in did not begin on this page.");
  if (!query.has("code")) throw new Error("The issuer did not sign you in.");
  sessionStorage.token = (await api("sign-in", { code: query.get("code"), verifier })).access_token;
}

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = $("token").value.trim();
  $("token").value = "";
  refresh();
};
$("sign-out").onclick = () => {
  showSignIn("Signed out.");
  $("token").focus();
};

try {
  const query = new URLSearchParams(location.search);
  if (query.has("state")) await returnFromIssuer(query);
  if (!sessionStorage.token) showSignIn("");
} catch (error) {
  showSignIn(error.message);
}
refresh();
setInterval(refresh, POLL_MS);
api("sign-in").then(({ url }) => {
  $("sso").hidden = !url;
  $("sso-button").onclick = () => goToIssuer(url);
}, (error) => say(error.message));
