import { useState } from "preact/hooks";
import { html } from "report/ui.js";

/** One text and a button. @param {{label: string, action: string, value?: string, placeholder?: string, list?: string, limit?: number, onSubmit: (text: string) => void}} props */
export function TextForm({ label, action, value = "", placeholder, list, limit, onSubmit }) {
  const [typed, setTyped] = useState(/** @type {string | null} */ (null));
  const text = typed ?? value;
  /** @param {Event} event */
  const submit = (event) => {
    event.preventDefault();
    if (text.trim() && text !== value) onSubmit(text.trim());
  };
  return html`
    <form class="inline" onSubmit=${submit}>
      <label class="field wide"><span>${label}</span>
        <input value=${text} placeholder=${placeholder} list=${list} maxlength=${limit} required autocomplete="off"
          onInput=${(/** @type {{currentTarget: HTMLInputElement}} */ event) => setTyped(event.currentTarget.value)} />
      </label>
      <button>${action}</button>
    </form>`;
}
