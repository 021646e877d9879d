// Plays the microphone or a file through an audio model.

import { Studio } from "../audio/studio.js";
import { client } from "../server.js";
import { el } from "../ui/dom.js";
import { chosenModel, isAudio, modelSelect } from "../ui/models.js";
import { emptyState, heading } from "../ui/parts.js";
import { uploadButton } from "./upload.js";

const SUBTITLE = "Send sound through a model over its live socket, and see and hear the result.";

export async function audioPage({ name, signal }) {
  const models = (await client.models()).filter(isAudio);
  signal.throwIfAborted();
  if (!models.length) return [heading("Audio", SUBTITLE), noAudioModels()];

  const model = chosenModel(models, name);
  const studio = new Studio(model);
  signal.addEventListener("abort", () => studio.close());
  onDroppedFile((file) => studio.openFile(file), signal);

  const chooser = modelSelect(models, model.name, (chosen) => {
    history.replaceState(null, "", `#/audio/${chosen}`); // which keeps the page, and its sound
    studio.useModel(chosenModel(models, chosen));
  });
  return [heading("Audio", SUBTITLE, chooser), ...studio.elements];
}

function noAudioModels() {
  return emptyState(
    "No audio models yet",
    "A model takes sound once its descriptor says how. Those of well-known models are shipped.",
    el("pre", "rnnserve serve gtcrn.onnx --descriptor gtcrn"),
    uploadButton(),
  );
}

/** A file may be dropped anywhere on the page. */
function onDroppedFile(open, signal) {
  function onDrag(event) {
    event.preventDefault(); // or the browser would leave the page for the file
    document.body.classList.toggle("dragging", event.type === "dragover");
    const [file] = event.dataTransfer.files;
    if (event.type === "drop" && file) open(file);
  }
  for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, onDrag, { signal });
}
