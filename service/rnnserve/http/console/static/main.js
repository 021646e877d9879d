// Signs in where a key is needed, and shows the page that the address names.

import { watchMetrics } from "./metrics/history.js";
import { audioPage } from "./pages/audio.js";
import { modelPage } from "./pages/model.js";
import { modelsPage } from "./pages/models.js";
import { overviewPage } from "./pages/overview.js";
import { signInPage } from "./pages/sign-in.js";
import { streamsPage } from "./pages/streams.js";
import { connect, hasKey, session, signOut } from "./server.js";
import { button, link } from "./ui/dom.js";
import { emptyState } from "./ui/parts.js";

const main = document.querySelector("main");
const nav = document.querySelector("nav");
const signOutButton = document.querySelector("#sign-out");

let visit = new AbortController(); // aborted when its page is left

/**
 * An address is `#/SECTION/MODEL`, with both parts optional. A page is a function of the model's
 * name, the visit's signal and `reload`, which gives the elements to show.
 */
function pageFor(section, name) {
  if (section === "") return overviewPage;
  if (section === "models") return name ? modelPage : modelsPage;
  if (section === "streams") return streamsPage;
  if (section === "audio") return audioPage;
  return () => [emptyState("There is no such page", link("#/", "Go to the overview"))];
}

/** `warnings` are those of the change that led here, if there was one. */
async function show(warnings) {
  visit.abort();
  visit = new AbortController();
  const { signal } = visit;
  const [, section = "", name = ""] = location.hash.split("/");

  let content;
  main.ariaBusy = "true";
  try {
    if (!session) await connect();
    const page = session ? pageFor(section, name) : signInPage;
    content = await page({ name, signal, reload: show, warnings });
  } catch (error) {
    content = error.status === 401 ? signInPage() : failurePage(error);
  }
  if (signal.aborted) return;

  main.ariaBusy = "false";
  main.replaceChildren(...content.filter(Boolean));
  (main.querySelector("[autofocus]") ?? main).focus({ preventScroll: true });
  updateFrame(section);
}

function failurePage(error) {
  const title = error.code === "unreachable" ? "The server does not answer" : "That did not work";
  return [
    emptyState(
      title,
      error.message,
      button("Try again", () => show()),
    ),
  ];
}

function updateFrame(section) {
  nav.hidden = !session;
  signOutButton.hidden = !(session && hasKey());
  signOutButton.title = `Signed in with the key ${session?.name}`;
  for (const item of nav.children) item.ariaCurrent = item.hash === `#/${section}` ? "page" : null;
  document.title = `${main.querySelector("h1, h2").textContent} · rnnserve`;
}

signOutButton.addEventListener("click", signOut);
addEventListener("hashchange", () => show());
await show();
watchMetrics();
