// The list of models.

import { client } from "../server.js";
import { el, link } from "../ui/dom.js";
import { isAudio, modelBadges, modelLink, versionLabel } from "../ui/models.js";
import { emptyState, heading, table } from "../ui/parts.js";
import { uploadButton } from "./upload.js";

export async function modelsPage() {
  const models = await client.models();
  const subtitle = "The cells and graphs that this server runs.";
  if (!models.length) return [heading("Models", subtitle), noModels()];

  const rows = models.map((model) => [
    modelLink(model.name),
    modelBadges(model),
    model.runs_on ?? "recurrent kernels",
    versionLabel(model.version),
    isAudio(model) && link(`#/audio/${model.name}`, "Try it"),
  ]);
  return [
    heading("Models", subtitle, uploadButton()),
    el("section.card", table(["Name", "Type", "Runs on", "Version", ""], rows)),
  ];
}

export function noModels() {
  return emptyState(
    "No models yet",
    "Upload one, or name its file when you start the server.",
    el("pre", "rnnserve serve model.onnx"),
    uploadButton(),
  );
}
