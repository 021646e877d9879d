// A modal form.

import { button, el, form } from "./dom.js";
import { ErrorLine } from "./parts.js";

/** It stays open while `action` runs, and shows the error if that fails. */
export function openDialog({ title, content, verb, busyVerb, action }) {
  const errors = new ErrorLine();
  const cancel = button("Cancel", () => dialog.close());
  const submit = el("button.primary", { type: "submit" }, verb);
  let isBusy = false;

  function setBusy(value) {
    isBusy = value;
    cancel.disabled = value; // the server finishes a change whether or not anyone waits
    submit.ariaDisabled = String(value);
    submit.textContent = value ? busyVerb : verb;
  }

  async function run() {
    if (isBusy) return;
    setBusy(true);
    await errors.guard(async () => {
      await action();
      dialog.close();
    });
    setBusy(false);
  }

  const actions = el("div.actions", cancel, submit);
  const dialog = el(
    "dialog",
    { ariaLabel: title },
    form(".stack", run, el("h2", title), content, errors.element, actions),
  );
  dialog.oncancel = (event) => isBusy && event.preventDefault();
  dialog.onclose = () => dialog.remove();
  document.querySelector("main").append(dialog);
  dialog.showModal();
}
