// Upload of a new model, or of a model's next version.

import { client, modelPath, session } from "../server.js";
import { openDialog } from "../ui/dialog.js";
import { button, el, select } from "../ui/dom.js";
import { field, icon } from "../ui/parts.js";

const NAME_PATTERN = "[A-Za-z0-9][A-Za-z0-9._\\-]{0,127}";

// The choices of a descriptor, besides the shipped ones.
const NONE = "None";
const KEPT = "The current version’s";
const OWN = "My own";

/** With a `model`, the upload replaces it. Only an admin gets the button. */
export function uploadButton(model, onReplaced) {
  if (!session.is_admin) return null;
  const label = [icon("upload"), model ? "Upload a version" : "Upload a model"];
  return button(label, () => openUpload(model, onReplaced), ".primary");
}

function openUpload(model, onReplaced) {
  const file = el("input", { type: "file", required: true });
  const name = el("input", {
    required: true,
    pattern: NAME_PATTERN,
    title: "Letters, digits, dots, dashes and underscores",
    autocapitalize: "none",
    value: model?.name ?? "",
  });
  let suggestedName = "";
  file.onchange = () => {
    if (name.value !== suggestedName) return;
    suggestedName = nameFor(file.files[0]?.name ?? "");
    name.value = suggestedName;
  };
  const descriptor = descriptorFields(model);

  openDialog({
    title: model ? `Upload a version of ${model.name}` : "Upload a model",
    content: [
      field("File", file, "An ONNX file without external data, or a model that rnncell saved."),
      !model && field("Name", name),
      descriptor.elements,
    ],
    verb: "Upload",
    busyVerb: "Uploading and compiling…",
    async action() {
      if (!model) await refuseToReplace(name.value);
      const path = modelPath(name.value, [], { descriptor: descriptor.value() });
      const { warnings } = await client.request("PUT", path, file.files[0]);
      if (model)
        onReplaced(warnings); // only this reply says that the signature has changed
      else location.hash = `#/models/${name.value}`;
    },
  });
}

/** A graph's next version begins with the descriptor that it has. */
function descriptorFields(model) {
  const descriptors = new Map(Object.entries(session.descriptors));
  if (model?.type === "graph") descriptors.set(KEPT, model.descriptor);

  const json = el("textarea", {
    rows: 6,
    spellcheck: false,
    placeholder: '{"constants": {"sr": 16000}}',
  });
  const jsonField = field("JSON", json);

  function choose(name) {
    json.value = descriptors.has(name) ? JSON.stringify(descriptors.get(name), null, 2) : "";
    jsonField.hidden = name === NONE;
  }

  const names = [NONE, ...descriptors.keys(), OWN];
  const first = descriptors.has(KEPT) ? KEPT : NONE;
  const choice = select(names, first, choose);
  choose(first);
  return {
    elements: [field("Descriptor", choice, "An audio model needs one to take sound."), jsonField],
    value: () => json.value.trim() || undefined,
  };
}

function nameFor(fileName) {
  const stem = fileName.replace(/\.\w+$/, "");
  return stem.replace(/[^\w.-]+/g, "-").replace(/^[._-]+|-+$/g, "");
}

/** The name is filled in from the file's, and could replace a model in use by accident. */
async function refuseToReplace(name) {
  const models = await client.models();
  if (models.some((model) => model.name === name)) {
    throw new Error(`There is a model named ${name}. To replace it, upload a version on its page.`);
  }
}
