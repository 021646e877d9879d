// Asks for a key.

import { signIn } from "../server.js";
import { el, form } from "../ui/dom.js";
import { ErrorLine, field } from "../ui/parts.js";

export function signInPage() {
  const errors = new ErrorLine();
  // It has no `name`, so that not even a form that was sent could put the key into an address.
  const key = el("input", {
    type: "password",
    required: true,
    pattern: " *[!-~]+ *",
    title: "A key has only ASCII characters, and no spaces",
    autofocus: true,
    autocomplete: "off",
  });

  async function submit() {
    try {
      await signIn(key.value.trim());
    } catch (error) {
      errors.show(error.status === 401 ? new Error("The server does not know this key.") : error);
      key.select();
    }
  }

  return [
    form(
      ".card.stack.sign-in",
      submit,
      el("h1", "Sign in"),
      el("p.muted", "This server needs a key. An admin key can also upload and roll back."),
      field("Key", key, "It is kept in this tab only, until you close it."),
      errors.element,
      el("button.primary", { type: "submit" }, "Sign in"),
    ),
  ];
}
