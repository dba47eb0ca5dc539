// Signing in to the service's viewer, and out again.

import { fill, h } from "./dom.js";
import { post } from "./server.js";
import { field, warnings } from "./widgets.js";

const WRONG_KEY = "That is not the service's key.";

export function signInPage(page) {
  const key = h("input.wide", { type: "password", autocomplete: "current-password", required: true });
  const problem = h("div");
  async function onsubmit(event) {
    event.preventDefault();
    try {
      await signIn(key.value.trim());
    } catch (error) {
      fill(problem, warnings([error.message.startsWith("the key") ? WRONG_KEY : error.message]));
    }
  }
  const about = h("p.dim", "Enter this service's key, the one in ", h("code", "ENVIRONMENT_API_KEY"), ".");
  const submit = h("button.primary", "Sign in");
  fill(
    page,
    h("form.card.sign-in", { onsubmit }, h("h1", "Sign in"), about, field("Key", key), problem, submit),
  );
  key.focus();
}

async function signIn(key) {
  // A header can carry only ASCII, and so can a key.
  if (/[^ -~]/.test(key)) throw new Error(WRONG_KEY);
  await post("sign-in", { "X-API-Key": key });
  location.reload();
}

export async function signOut() {
  await post("sign-out");
  location.reload();
}
