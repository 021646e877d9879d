// What several pages say about models.

import { el, link, select } from "./dom.js";
import { shortVersion } from "./format.js";
import { badge, field } from "./parts.js";

export function isAudio(model) {
  return Boolean(model.descriptor.audio);
}

/** Other audio models give values, such as the probability of speech. */
export function givesSound(model) {
  return (model.descriptor.audio.output ?? "values") !== "values";
}

export function modelLink(name) {
  return link(`#/models/${name}`, name, ".name");
}

export function modelBadges(model) {
  const kind = model.type === "cell" ? `${model.descriptor.kind.toUpperCase()} cell` : "Graph";
  return el("span.badges", badge(kind), isAudio(model) && badge("Audio", ".accent"));
}

export function versionLabel(version) {
  if (!version) return el("span.muted", "No weights yet");
  return el("code", { title: version }, shortVersion(version));
}

export function modelSelect(models, name, onchange) {
  const names = models.map((model) => model.name);
  return field("Model", select(names, name, onchange));
}

/** The model that the address names, or else the first. */
export function chosenModel(models, name) {
  const model = name ? models.find((model) => model.name === name) : models[0];
  if (!model) throw new Error(`This page has no model named “${name}”.`);
  return model;
}
