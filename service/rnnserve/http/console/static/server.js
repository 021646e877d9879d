// The client that all pages share, and the key that it sends.

import { Client } from "../rnnserve.js";

// Session storage belongs to one tab, ends with it, and is never sent anywhere.
const KEY_ITEM = "rnnserve-key";

export const client = clientWith(sessionStorage.getItem(KEY_ITEM));

/** The caller's `name` and `is_admin`, and the shipped `descriptors`. Null until `connect`. */
export let session = null;

/** Leaves `session` null if the server needs a key, and there is none yet. */
export async function connect() {
  const { needs_key, descriptors } = await client.request("GET", "/console/setup");
  if (needs_key && !hasKey()) return;
  session = { ...(await identify(client)), descriptors };
}

export function hasKey() {
  return sessionStorage.getItem(KEY_ITEM) !== null;
}

/** Throws unless the server accepts the key. */
export async function signIn(key) {
  await identify(clientWith(key));
  sessionStorage.setItem(KEY_ITEM, key);
  location.reload();
}

/** The reload drops all that the key was shown. */
export function signOut() {
  sessionStorage.removeItem(KEY_ITEM);
  location.reload();
}

/** A model's route, or one below it. Values that are undefined are left out of the query. */
export function modelPath(name, below = [], query = {}) {
  const path = [name, ...below].map(encodeURIComponent).join("/");
  const given = Object.entries(query).filter(([, value]) => value !== undefined);
  return `/v1/cells/${path}${given.length ? `?${new URLSearchParams(given)}` : ""}`;
}

function clientWith(key) {
  return new Client(undefined, { key });
}

function identify(asker) {
  return asker.request("GET", "/console/caller");
}
