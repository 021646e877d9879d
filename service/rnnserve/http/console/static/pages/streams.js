// A model's stored streams, a page at a time.

import { client, modelPath, session } from "../server.js";
import { openDialog } from "../ui/dialog.js";
import { button, el, fill, form } from "../ui/dom.js";
import { fromNow } from "../ui/format.js";
import { chosenModel, modelSelect, versionLabel } from "../ui/models.js";
import { ErrorLine, badge, emptyState, field, heading, table } from "../ui/parts.js";
import { noModels } from "./models.js";

const PAGE_SIZE = 50;
const SUBTITLE = "The states that the server keeps between steps. Live sockets store none.";

export async function streamsPage({ name }) {
  const models = await client.models();
  if (!models.length) return [heading("Streams", SUBTITLE), noModels()];

  const model = chosenModel(models, name);
  const errors = new ErrorLine();
  const list = el("div", { tabIndex: -1 });
  const owner = el("input", { type: "search", placeholder: "Any key", autocapitalize: "none" });

  /** `trail` has the `after` of each page up to the one to show. */
  async function load(trail) {
    const query = { after: trail.at(-1), limit: PAGE_SIZE, owner: owner.value.trim() || undefined };
    const { streams, next } = await client.request(
      "GET",
      modelPath(model.name, ["streams"], query),
    );
    const turnTo = (pages) => errors.guard(() => load(pages)).then(() => list.focus());
    if (!streams.length && trail.length > 1) return load(trail.slice(0, -1));
    if (!streams.length) return fill(list, noStreams(model));

    const pager = el(
      "div.actions.pager",
      trail.length > 1 && button("Previous", () => turnTo(trail.slice(0, -1))),
      next && button("Next", () => turnTo([...trail, next])),
    );
    fill(
      list,
      el(
        "section.card",
        streamTable(model, streams, () => turnTo(trail)),
        pager,
      ),
    );
  }

  await load([""]);
  const filters = form(
    ".actions",
    () => errors.guard(() => load([""])),
    modelSelect(models, model.name, (chosen) => (location.hash = `#/streams/${chosen}`)),
    session.is_admin && field("Owner", owner),
    el("button", { type: "submit" }, "Refresh"),
  );
  return [heading("Streams", SUBTITLE, filters), errors.element, list];
}

function noStreams(model) {
  const url = client.url + modelPath(model.name, ["streams", "my-stream"]);
  return emptyState(
    "No open streams",
    "A client opens one like this.",
    el("pre", `curl -X PUT ${url}`),
  );
}

function streamTable(model, streams, onClosed) {
  const rows = streams.map((stream) => [
    el("code", stream.id),
    stream.owner || "–",
    stream.seq.toLocaleString("en"),
    el(
      "span.badges",
      versionLabel(stream.version),
      stream.version !== model.version && badge("older"),
    ),
    fromNow(stream.expires_at),
    button("Close", () => confirmClose(model, stream, onClosed)),
  ]);
  return table(["Id", "Owner", "Steps", "Version", "Expires", ""], rows);
}

function confirmClose(model, { id, owner, epoch }, onClosed) {
  openDialog({
    title: "Close this stream?",
    content: el("p", "The state of ", el("code", id), " will be lost, and its next step refused."),
    verb: "Close stream",
    busyVerb: "Closing…",
    async action() {
      await client.request("DELETE", modelPath(model.name, ["streams", id], { owner, epoch }));
      onClosed();
    },
  });
}
