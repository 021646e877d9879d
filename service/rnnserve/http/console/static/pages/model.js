// One model: its signature, its versions and its descriptor.

import { client } from "../server.js";
import { el, link } from "../ui/dom.js";
import { duration } from "../ui/format.js";
import { isAudio, modelBadges } from "../ui/models.js";
import { badge, card, heading, icon, table } from "../ui/parts.js";
import { uploadButton } from "./upload.js";
import { versionsCard } from "./versions.js";

export async function modelPage({ name, reload, warnings }) {
  const model = await client.model(name);
  const { inputs, outputs, states } = model.signature;
  const inputNotes = new Map(Object.keys(states).map((input) => [input, "state"]));
  const outputNotes = new Map(
    Object.entries(states).map(([input, output]) => [output, `next ${input}`]),
  );
  return [
    heading(
      model.name,
      modelBadges(model),
      link(`#/streams/${name}`, "Streams", ".button"),
      isAudio(model) && link(`#/audio/${name}`, [icon("microphone"), "Try it"], ".button"),
      uploadButton(model, reload),
    ),
    ...(warnings ?? model.warnings).map((warning) => el("p.notice.warning", warning)),
    model.runs_on && howItRuns(model),
    el(
      "div.columns",
      card("Inputs", tensorTable(inputs, inputNotes)),
      card("Outputs", tensorTable(outputs, outputNotes)),
    ),
    versionsCard(model, reload),
    el(
      "details.card",
      el("summary", "Descriptor"),
      el("pre", JSON.stringify(model.descriptor, null, 2)),
    ),
  ];
}

function howItRuns({ runs_on, why, descriptor: { audio } }) {
  const reason = `${why.charAt(0).toUpperCase()}${why.slice(1)}.`;
  return card(
    "How it runs",
    el("p", badge(runs_on, ".accent"), " ", reason),
    audio && el("p", badge(`${audio.rate / 1000} kHz audio`, ".accent"), " ", framing(audio)),
  );
}

function framing({ rate, frame, hop }) {
  return `It looks at ${duration(frame / rate)} of sound every ${duration(hop / rate)}.`;
}

function tensorTable(tensors, notes) {
  const rows = Object.entries(tensors).map(([name, { dtype, shape, optional }]) => {
    const note = notes.get(name) ?? (optional ? "optional" : null);
    return [
      el("span.badges", el("code", name), note && badge(note)),
      el("code.whole", dtype),
      el("code", `[${shape.join(", ")}]`),
    ];
  });
  return table(["Name", "Type", "Shape"], rows);
}
