// A model's versions, and rollback.

import { client, modelPath, session } from "../server.js";
import { openDialog } from "../ui/dialog.js";
import { button, el } from "../ui/dom.js";
import { bytes, fromNow } from "../ui/format.js";
import { versionLabel } from "../ui/models.js";
import { badge, card, table } from "../ui/parts.js";

export function versionsCard(model, onChange) {
  if (!model.version) return card("Versions", el("p.muted", "This cell has no weights yet."));

  const rows = model.history.map((entry) => {
    const { version } = entry;
    const rollBack = button("Roll back to this", () => confirmRollback(model, version, onChange));
    return [
      versionLabel(version),
      status(entry),
      entry.created_at ? fromNow(entry.created_at) : "–",
      origin(entry),
      bytes(entry.weight_bytes),
      session.is_admin && !entry.current && rollBack,
    ];
  });
  return card("Versions", table(["Version", "Status", "Stored", "From", "Weights", ""], rows));
}

function status({ current, rolled_back, in_use }) {
  if (current) return badge("current", ".good");
  return el(
    "span.badges",
    rolled_back ? badge("rolled back", ".warning") : badge("earlier"),
    in_use && badge("has streams"),
  );
}

function origin({ file, key }) {
  if (file) return el("code", file);
  return key ? `the key ${key}` : "an upload";
}

function confirmRollback(model, version, onChange) {
  openDialog({
    title: `Roll ${model.name} back?`,
    content: el(
      "p",
      "New requests and streams will use ",
      versionLabel(version),
      ". Open streams stay on the version that they began with.",
    ),
    verb: "Roll back",
    busyVerb: "Rolling back…",
    async action() {
      const reply = await client.request("POST", modelPath(model.name, ["rollback"]), { version });
      onChange(reply.warnings);
    },
  });
}
