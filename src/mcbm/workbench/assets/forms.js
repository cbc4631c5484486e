import { useState } from "preact/hooks";
import { html } from "report/ui.js";

/** One text and a button. An `optional` one is also sent if it is empty or unchanged. @param {{label: string, action: string, value?: string, placeholder?: string, list?: string, limit?: number, optional?: boolean, onSubmit: (text: string) => void, children?: Content}} props */
export function TextForm({ label, action, value = "", placeholder, list, limit, optional, onSubmit, children }) {
  const [typed, setTyped] = useState(/** @type {string | null} */ (null));
  const text = typed ?? value;
  /** @param {Event} event */
  const submit = (event) => {
    event.preventDefault();
    if (optional || (text.trim() && text !== value)) onSubmit(text.trim());
  };
  return html`
    <form class="inline" onSubmit=${submit}>
      <label class="field wide"><span>${label}</span>
        <input value=${text} placeholder=${placeholder} list=${list} maxlength=${limit} required=${!optional} autocomplete="off"
          onInput=${(/** @type {{currentTarget: HTMLInputElement}} */ event) => setTyped(event.currentTarget.value)} />
      </label>
      <button>${action}</button>${children}
    </form>`;
}
