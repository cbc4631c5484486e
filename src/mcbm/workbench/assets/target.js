// The form under the curve, which sets the run's target.

import { useState } from "preact/hooks";
import { html, Note, useAround } from "report/ui.js";
import { useLive } from "workbench/live.js";

/** @param {{label: string, share: number | null | undefined, onInput: (share: number | null) => void}} props */
function Percent({ label, share, onInput }) {
  const [typed, setTyped] = useState(/** @type {string | null} */ (null));
  /** @param {{currentTarget: HTMLInputElement}} event */
  const type = ({ currentTarget: { value } }) => {
    setTyped(value);
    onInput(Number((Number(value.replace(",", ".")) / 100).toFixed(6)) || null);
  };
  return html`
    <label class="field wide"><span>${label}</span>
      <input inputmode="decimal" pattern=" *[1-9][0-9]?([.,][0-9]+)? *" title="A percentage from 1 to under 100, such as 95"
        value=${typed ?? (share ? Number((100 * share).toFixed(4)) : "")} onInput=${type} onBlur=${() => setTyped(null)} />
    </label>`;
}

/** @param {{label?: string, picked: number | null, onPick: (recall: number | null) => void}} props */
export function TargetTools({ label, picked, onPick }) {
  const [{ target }, { submit }] = [useAround().run.metrics, useLive()];
  const [[accuracy, setAccuracy], [emptied, setEmptied]] = [useState(target?.accuracy), useState(false)];
  const recalls = new Map(Object.entries(target?.recall ?? {}));
  if (label && picked) recalls.set(label, picked);
  else if (label && emptied) recalls.delete(label);
  /** @param {Event} event */
  const save = (event) => {
    event.preventDefault();
    submit({ action: "target", recall: Object.fromEntries(recalls), accuracy });
  };
  /** @param {number | null} share */
  const type = (share) => {
    setEmptied(share == null);
    onPick(share);
  };
  const clear = () => {
    setAccuracy(null);
    onPick(null);
    submit({ action: "target" });
  };
  return html`
    <form class="inline" onSubmit=${save}>
      ${label && html`<${Percent} label="Catch this % of ${label}" share=${recalls.get(label)} onInput=${type} />`}
      <${Percent} label="Be right on this % when sure" share=${accuracy} onInput=${setAccuracy} />
      <button class="primary">Set the target</button>
      ${target && html`<button type="button" onClick=${clear}>Clear it</button>`}
    </form>
    <${Note}>Click on the curve, or type a share. The point is then found on held-out training photos, and again after every edit.<//>`;
}
